"""Observe, plan, apply: the wiring between the planner, the drivers, the runtimes and the ledger."""

from vnpu.manager.core import Manager

__all__ = ["Manager"]
