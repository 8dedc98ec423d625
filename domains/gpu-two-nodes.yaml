# On the same server: a GPU from each node, so the guest has two cells and an expander bus for each.
vms:
  - name: train
    vcpus: 8
    memory: 64GiB
    cpu_policy: dedicated
    firmware: efi
    spare_ports: 1
    image: /srv/images/guest.qcow2
    slices:
      - {name: gpu0, card: 03:00.0}
      - {name: gpu1, card: 83:00.0}
