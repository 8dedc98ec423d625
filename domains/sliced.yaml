# One card, serving a VM, a container in that VM, and a container on the host.
cards:
  - {name: npu0, emulated: {cpus: "3", memory: 4GiB}, policy: fixed}
vms:
  - name: infer
    vcpus: 4
    memory: 2GiB
    image: /srv/images/guest.qcow2
    slices:
      - {name: a, card: npu0, share: 50, memory: 1GiB}
    containers:
      - {name: web, image: app, command: [python3, serve.py], slice: {from: a, share: 50, memory: 512MiB}}
containers:
  - name: batch
    image: app
    env: {BATCH_SIZE: "8"}
    volumes: ["/srv/models:/models:ro"]
    slice: {card: npu0, share: 25, memory: 1GiB}
