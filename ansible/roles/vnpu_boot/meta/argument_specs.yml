---
argument_specs:
  main:
    short_description: Keep a set of options on the kernel's command line
    description: Sets the fact C(vnpu_boot_reboot_needed). The roles vnpu_host and vnpu_guest use it.
    options:
      vnpu_boot_name:
        description: Names the set. An option that leaves the set leaves the command line.
        type: str
        required: true
      vnpu_boot_options:
        description: The options. Words that belong together go in one entry.
        type: list
        elements: str
        required: true
      vnpu_boot_reboot:
        description: Reboot if the running kernel differs.
        type: bool
        default: false
