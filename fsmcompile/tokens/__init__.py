"""Converts an automaton over bytes to a table over tokens. `lift` is the entry point."""
