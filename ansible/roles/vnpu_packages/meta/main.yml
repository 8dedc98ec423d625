---
galaxy_info:
  description: Installs the system packages that are missing, and needs no mirror when none is
  standalone: false
dependencies: []
