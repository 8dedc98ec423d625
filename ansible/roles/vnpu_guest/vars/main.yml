---
vnpu_guest_folder: "{{ vnpu_guest_package | default(vnpu_guest_workshop.path ~ '/package') }}"
vnpu_guest_outdated: "{{ vnpu_guest_installed.content | default('') != vnpu_guest_offered.content }}"
