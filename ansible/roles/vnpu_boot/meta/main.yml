---
galaxy_info:
  description: Keeps a set of options on the kernel's command line, and says when a reboot is needed
  standalone: false
dependencies: []
