"""How kernels are compiled, cached on disk, given memory, and called."""
