"""Builds the fragments that recognize arrays."""
