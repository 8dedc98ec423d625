# passthrough-container: the VM gets the whole card, and its guest cuts the slices.
vms:
  - name: vnpu-demo-whole
    vcpus: 1
    memory: 1GiB
    image: $image
    kernel: $kernel
    initrd: $initrd
    cmdline: $cmdline
    transport: $transport
    slices:
      - {name: whole, card: npu0, via: passthrough}
    containers:
      - name: large
        image: $container_root
        command: [python3, /job/infer.py, large]
        volumes: ["./job:/job:ro"]
        slice: {from: whole, share: 75, memory: 512MiB}
      - name: small
        image: $container_root
        command: [python3, /job/infer.py, small]
        volumes: ["./job:/job:ro"]
        slice: {from: whole, share: 25, memory: 256MiB}
