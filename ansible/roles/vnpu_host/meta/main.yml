---
galaxy_info:
  description: Prepares a host for vnpu with packages, vnpu itself, the IOMMU, huge pages and units
  standalone: false
dependencies: []
