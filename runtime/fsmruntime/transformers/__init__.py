"""Constrained generation with Hugging Face transformers."""

from fsmruntime.transformers.generation import generate
from fsmruntime.transformers.outputs import Generation, Step
from fsmruntime.transformers.processor import TableLogitsProcessor, prefix_allowed_tokens_fn

__all__ = ["Generation", "Step", "TableLogitsProcessor", "generate", "prefix_allowed_tokens_fn"]
