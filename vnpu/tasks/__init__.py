"""The task pool: work that waits until its slices fit.

The commands, their JSON and the variables that a task gets are public. These modules are not.
"""
