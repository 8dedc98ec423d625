# On a four-node Kunpeng 920 server: any two of its eight Ascend 310P cards, as close together as they come.
vms:
  - name: ascend
    vcpus: 8
    memory: 16GiB
    image: /srv/images/guest.qcow2
    properties:
      hw:cpu_policy: dedicated
      hw:mem_page_size: large
      resources:CUSTOM_PCI_19E5_D500: 2
