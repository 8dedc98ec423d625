"""Specs and settings: reading them, and checking them."""
