"""Byte automata that call one another, and their linking into one automaton with instructions."""
