"""Plain data and errors, shared by every other package."""
