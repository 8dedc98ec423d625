"""The guest side: the vNPU's driver, and the daemon that serves its slices."""
