"""The real vLLM and SGLang."""
