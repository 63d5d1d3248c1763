"""Convert a Python type to a JSON Schema whose instances Pydantic accepts."""
