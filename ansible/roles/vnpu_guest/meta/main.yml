---
galaxy_info:
  description: Prepares a guest for vnpu with packages, the guest package and interrupts
  standalone: false
dependencies: []
