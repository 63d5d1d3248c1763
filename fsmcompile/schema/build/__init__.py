"""Builds the fragments that recognize JSON values from constraints."""
