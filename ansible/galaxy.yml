---
namespace: vnpu
name: vnpu
version: 0.2.0
readme: README.md
description: Split a host's accelerators with vnpu, and hand the slices to VMs and containers
authors:
  - The vnpu project
tags: [infrastructure, linux, libvirt]
dependencies: {}
build_ignore: [.ansible, .ansible-lint, "*.tar.gz"]
