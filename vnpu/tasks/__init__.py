"""The task pool: work that waits until its slices fit."""
