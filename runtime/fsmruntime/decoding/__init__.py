"""Per-output decoding on the CPU: matchers, drafts, forced text, blocklists and token limits."""
