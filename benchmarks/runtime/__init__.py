"""Steps, batches, drafts and loaded tables."""
