"""Domain XML and CDI files."""
