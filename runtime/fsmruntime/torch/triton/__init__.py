"""The backend for GPUs: `transitions` in Triton kernels."""

from fsmruntime.torch.triton.launches import TritonBackend

__all__ = ["TritonBackend"]
