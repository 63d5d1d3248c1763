"""Finite automata over integer symbols: NFAs, DFAs, determinization, minimization and products."""
