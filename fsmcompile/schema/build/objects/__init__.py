"""Builds the fragments that recognize objects."""
