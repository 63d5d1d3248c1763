"""The vLLM adapter: hooks for its front end, and a speculative method for its workers."""
