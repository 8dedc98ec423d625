---
vnpu_host_source_on_controller: false
vnpu_host_git_version: HEAD
vnpu_host_venv: /opt/vnpu-host
vnpu_host_pip_arguments: []
vnpu_host_extra_packages: []
vnpu_host_iommu: true
vnpu_host_huge_pages: {}
vnpu_host_units: true
vnpu_host_reboot: false
