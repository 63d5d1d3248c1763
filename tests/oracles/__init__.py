"""Independent judges of what a table must accept."""
