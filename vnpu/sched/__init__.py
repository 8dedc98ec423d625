"""Scheduling rules, with no clock or process of their own."""
