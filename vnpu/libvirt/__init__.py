"""VMs: libvirt's API, domain XML, and the files of a VM."""
