"""The emulated card: supervisor, scheduler, workers and ports."""
