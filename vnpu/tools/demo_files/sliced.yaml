# Three modes at once: the host cuts every slice.
vms:
  - name: vnpu-demo-sliced
    vcpus: 1
    memory: 1GiB
    image: $image
    kernel: $kernel
    initrd: $initrd
    cmdline: $cmdline
    transport: $transport
    files: ["./job:/job"]
    slices:
      - {name: a, card: npu0, share: 25, memory: 256MiB}   # vm
      - {name: b, card: npu0, share: 25, memory: 256MiB}   # vm-container
    containers:
      - name: web
        image: $container_root
        command: [python3, /job/infer.py, web]
        volumes: ["./job:/job:ro"]
        slice: {from: b}
containers:
  - name: batch                                            # container
    image: $container_root
    command: [python3, /job/infer.py, batch]
    volumes: ["./job:/job:ro"]
    slice: {card: npu0, share: 25, memory: 256MiB}
