"""Extract the schema from a `response_format` envelope of the OpenAI or Anthropic API."""

from typing import Any

# The request parameters whose value is a format, or an object with another of these parameters.
_REQUEST_PARAMETERS = ("response_format", "output_format", "output_config", "text", "format")
_NAMED_SCHEMA_KEYS = {"name", "description", "strict", "schema"}


def unwrap_envelope(value: Any) -> tuple[str, Any] | None:
    """Return the pointer and value of the content of `value`, or None if it is no envelope."""
    match value:
        case {"type": "json_schema", "json_schema": {"schema": schema}}:  # Chat Completions
            return "/json_schema/schema", schema
        case {"type": "json_schema", "schema": schema}:  # Responses, and Anthropic
            return "/schema", schema
        case {"type": "structural_tag"}:  # vLLM and SGLang accept a tag instead of a schema.
            return "", value
        case {"type": "json_object", **other_members} if not other_members:
            return "", {"type": "object"}
        case {"schema": dict(schema)} if value.keys() <= _NAMED_SCHEMA_KEYS:
            return "/schema", schema
        case dict() if len(value) == 1:
            [(key, inner)] = value.items()
            if key in _REQUEST_PARAMETERS and (content := unwrap_envelope(inner)):
                return f"/{key}{content[0]}", content[1]
    return None
