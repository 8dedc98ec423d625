"""Ring and message formats. Standard library only, since workloads import it."""
