cards:
  - {name: npu0, emulated: {cpus: "$cpu", memory: 1GiB}, policy: fixed}
