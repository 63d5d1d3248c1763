"""The SGLang adapter: a grammar backend, and hooks for its front end."""
