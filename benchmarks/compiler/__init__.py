"""Compile times and memory, and a replay through every engine."""
