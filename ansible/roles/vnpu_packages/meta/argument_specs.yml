---
argument_specs:
  main:
    short_description: Install the system packages that are missing
    description: The roles vnpu_host and vnpu_guest use it.
    options:
      vnpu_packages_names:
        description: The packages.
        type: list
        elements: str
        required: true
