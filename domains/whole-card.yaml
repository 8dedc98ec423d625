# The whole card goes to a VM with CPUs of its own. Its guest cuts the slices.
cards:
  - {name: npu0, emulated: {cpus: "3", memory: 4GiB}}
vms:
  - name: tenant
    vcpus: 2
    memory: 4GiB
    cpu_policy: dedicated
    firmware: efi
    image: /srv/images/guest.qcow2
    slices:
      - {name: whole, card: npu0, via: passthrough}
    containers:
      - {name: large, image: app, slice: {from: whole, share: 75}}
      - {name: small, image: app, slice: {from: whole, share: 25}}
