"""Programs built on the manager: the demo, host checks, guest images, benchmarks and the standard's tests."""
