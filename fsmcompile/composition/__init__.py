"""An algebra of automata: sequence, choice, repetition and free text."""
