"""Scheduling rules, with no clock or process of their own. What `__all__` names is public, for users' policies."""

from vnpu.sched.policies import Family, Member, Terms

__all__ = ["Family", "Member", "Terms"]
