"""The backend for CPUs, in numba kernels."""

from fsmruntime.torch.cpu.steps import CpuBackend

__all__ = ["CpuBackend"]
