"""The tests of GB/T 45401.1, clause 9, and their report."""
