---
vnpu_boot_record: /etc/vnpu/kernel-options-{{ vnpu_boot_name }}.json
vnpu_boot_previous: "{{ vnpu_boot_recorded.content | default('[]' | b64encode) | b64decode | from_json }}"
vnpu_boot_loader: "{{ vnpu_boot_tools.files | map(attribute='path') | map('basename') | sort | last | default('') }}"
vnpu_boot_running: " {{ vnpu_boot_cmdline.content | b64decode | trim }} "
# Padded with spaces, so that hugepages=1 is not found in hugepages=16.
vnpu_boot_wanted: "{{ vnpu_boot_options | map('regex_replace', '^(.+)$', ' \\1 ') }}"
vnpu_boot_dropped: "{{ vnpu_boot_previous | reject('in', vnpu_boot_options) | map('regex_replace', '^(.+)$', ' \\1 ') }}"
vnpu_boot_missing: "{{ vnpu_boot_wanted | reject('in', vnpu_boot_running) | map('trim') }}"
vnpu_boot_lingering: "{{ vnpu_boot_dropped | select('in', vnpu_boot_running) | map('trim') }}"
