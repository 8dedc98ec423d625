"""Reading and editing domain XML. Nothing here calls libvirt."""
