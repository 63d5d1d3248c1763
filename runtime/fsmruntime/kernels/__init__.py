"""The CPU's numba kernels, which pack a table, fill masks and advance states."""
