"""Validity, coverage and the quality of answers."""
