"""Reading the machine, and running programs on it."""
