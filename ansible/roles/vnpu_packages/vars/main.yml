---
vnpu_packages_installed: "{{ vnpu_packages_found.stdout_lines | select('match', 'installed ') | map('split') | map('last') }}"
vnpu_packages_missing: "{{ vnpu_packages_names | reject('in', vnpu_packages_installed) }}"
