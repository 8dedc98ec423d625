"""Front ends that build on the manager: images, the demo and host checks."""
