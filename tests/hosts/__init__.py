"""Tests that need a host installed. `scripts/test-hosts` runs them."""
