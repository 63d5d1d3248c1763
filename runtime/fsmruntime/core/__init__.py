"""The meaning of a table's numbers: its layout, states, transitions and token budget."""
