---
argument_specs:
  main:
    short_description: Prepare a guest for vnpu
    description: Takes root. Sets the fact C(vnpu_boot_reboot_needed).
    options:
      vnpu_guest_from:
        description: The machine in the inventory that the guest package comes from, best the VM's host.
        type: str
        default: localhost
      vnpu_guest_executable:
        description: The C(vnpu) command on that machine.
        type: str
        default: vnpu
      vnpu_guest_package:
        description: A folder on that machine that C(vnpu guest-package) wrote. If left out, the role runs the command.
        type: str
      vnpu_guest_packages:
        description: The system's packages.
        type: list
        elements: str
        default: [python3, python3-numpy, qemu-guest-agent, kmod, tar, gzip]
      vnpu_guest_containers:
        description: Also install podman.
        type: bool
        default: true
      vnpu_guest_iommu:
        description: On x86-64, boot with C(intel_iommu=on), so that interrupts wake the agent.
        type: bool
        default: true
      vnpu_guest_reboot:
        description: Reboot if the kernel's options call for it.
        type: bool
        default: false
