"""Computes how many tokens each node needs to complete the output, for one vocabulary.

`predecessors` reverses the table's transitions, `search` runs the distance search on them, and
`tabulation` writes the results into the table. The docstring of `search` explains the algorithm.
"""
