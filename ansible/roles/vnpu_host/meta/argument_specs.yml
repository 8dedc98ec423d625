---
argument_specs:
  main:
    short_description: Prepare a host for vnpu
    description: Takes root. Sets the fact C(vnpu_boot_reboot_needed).
    options:
      vnpu_host_source:
        description: The absolute path of vnpu's wheel or source folder on the host, or a git URL.
        type: str
        required: true
      vnpu_host_source_on_controller:
        description: The source is a wheel on the controller, to be copied to the host.
        type: bool
        default: false
      vnpu_host_git_version:
        description: The branch, tag or commit of a git URL.
        type: str
        default: HEAD
      vnpu_host_venv:
        description: The virtual environment to install into. C(/usr/local/bin/vnpu) links to its command.
        type: str
        default: /opt/vnpu-host
      vnpu_host_python:
        description: The Python that makes the environment, 3.11 or later. The default is C(/usr/bin/python3), or on
          Ubuntu 22.04 and Rocky 9 their C(python3.11).
        type: str
      vnpu_host_pip_arguments:
        description: More arguments for C(pip install), such as C(--no-index) and C(--find-links).
        type: list
        elements: str
        default: []
      vnpu_host_packages:
        description: The system's packages. The default has QEMU, libvirt and podman, for apt or dnf.
        type: list
        elements: str
      vnpu_host_extra_packages:
        description: More packages.
        type: list
        elements: str
        default: []
      vnpu_host_settings:
        description: The content of C(/etc/vnpu/settings.yaml), with absolute paths. If left out, the file is left alone.
        type: dict
      vnpu_host_iommu:
        description: Turn the IOMMU on, in pass-through mode, at the next boot.
        type: bool
        default: true
      vnpu_host_huge_pages:
        description: How many pages of each size, such as C(2M) or C(1G), to reserve at the next boot.
        type: dict
        default: {}
      vnpu_host_units:
        description: Install vnpu's systemd units, and enable and start them and libvirt.
        type: bool
        default: true
      vnpu_host_reboot:
        description: Reboot if the kernel's options call for it.
        type: bool
        default: false
