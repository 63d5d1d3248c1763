"""The tests, and the slow reference implementations that they compare with."""
