# On a two-node AMD server: one GPU with its audio function, huge pages, and room to grow.
vms:
  - name: render
    vcpus: 4
    max_vcpus: 8
    memory: 16GiB
    firmware: efi
    image: /srv/images/guest.qcow2
    properties:
      hw:cpu_policy: dedicated
      hw:emulator_threads_policy: isolate
      hw:mem_page_size: 1GB
    slices:
      - {name: gpu, card: 83:00.0}
