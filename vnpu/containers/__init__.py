"""Containers: CDI files, and podman."""
