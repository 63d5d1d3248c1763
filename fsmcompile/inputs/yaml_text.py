"""Parse YAML text to the equivalent JSON value.

PyYAML parses the structure, and this module converts scalars by the core schema of YAML 1.2. PyYAML
implements YAML 1.1, which would convert `enum: [yes, no]` to booleans and leave `1e3` a string.
"""

import math
import re
from typing import Any

import yaml

from fsmcompile.errors import CompileError
from fsmcompile.inputs.json_text import make_duplicate_key_error, make_syntax_error
from fsmcompile.schema.parse.document import MAX_NESTING, join_pointer, make_nesting_error

# Bounds the expansion of aliases. For a longer text, the limit is one value per character.
_MAX_VALUES = 250_000
_MAX_DIGITS = 500  # Python refuses to convert an integer that has thousands of digits.
_TAG_PREFIX = "tag:yaml.org,2002:"
_PLAIN_TAG = "?"  # YAML's non-specific tag, for a scalar whose text determines its type
_CONSTANTS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_INTEGER = re.compile(r"[-+]?[0-9]+")
_PREFIXED_INTEGER = re.compile(r"0o[0-7]+|0x[0-9a-fA-F]+")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")


class _YamlComposer(yaml.BaseLoader):
    """A loader that assigns `_PLAIN_TAG` to each scalar that has neither quotes nor a tag."""


_YamlComposer.add_implicit_resolver(_PLAIN_TAG, re.compile(""), None)


def parse_yaml(text: str) -> tuple[Any, dict[str, int]]:
    """Return the value of the YAML `text`, and a map from JSON pointers to offsets in `text`.

    The offset of a mapping entry is that of its key.
    """
    try:
        composer = _YamlComposer(text)
        root = composer.get_single_node()
    except yaml.MarkedYAMLError as error:
        cause = ", ".join(filter(None, (error.context, error.problem)))
        offset = error.problem_mark.index if error.problem_mark else 0
        raise make_syntax_error(text, offset, f"the schema is not YAML: {cause}") from None
    except yaml.reader.ReaderError as error:
        raise make_syntax_error(
            text, error.position, f"the schema is not YAML: {error.reason}"
        ) from None
    except (ValueError, OverflowError):  # PyYAML passes any \U escape on to `chr`.
        cause = "the schema is not YAML: this escape names no character"
        raise make_syntax_error(text, composer.index, cause) from None
    except RecursionError:
        raise make_nesting_error() from None
    if root is None:
        raise CompileError("the file contains no schema", line=1)
    converter = _YamlConverter(text)
    return converter.convert_node(root, "", root, 0), converter.offsets


class _YamlConverter:
    """Converts a YAML node graph to a JSON value, and records each value's offset in `offsets`."""

    def __init__(self, text: str) -> None:
        self.offsets: dict[str, int] = {}
        self._text = text
        self._node_count = 0

    def convert_node(self, node: yaml.Node, pointer: str, key: yaml.Node, depth: int) -> Any:
        """Return the JSON value of `node`, which is at `pointer` and at nesting level `depth`.

        `key` is the node whose offset is recorded: the mapping key of `node`, or else `node`
        itself.
        """
        self._count_node(node, depth)
        self.offsets[pointer] = key.start_mark.index
        if isinstance(node, yaml.SequenceNode):
            return [
                self.convert_node(item, join_pointer(pointer, index), item, depth + 1)
                for index, item in enumerate(node.value)
            ]
        if isinstance(node, yaml.MappingNode):
            return {
                name: self.convert_node(child, join_pointer(pointer, name), child_key, depth + 1)
                for name, (child_key, child) in self._collect_members(node, pointer, depth).items()
            }
        return self._convert_scalar(node)

    def _count_node(self, node: yaml.Node, depth: int) -> None:
        """Count `node`, and raise CompileError if the node count or `depth` exceeds its limit."""
        self._node_count += 1
        if depth > MAX_NESTING:
            raise self._make_error(
                node, make_nesting_error().cause, "for recursion, use $ref and not an alias"
            )
        if self._node_count > (limit := max(_MAX_VALUES, len(self._text))):
            raise self._make_error(node, f"the file expands to more than {limit:,} values")

    def _collect_members(
        self, node: yaml.Node, pointer: str, depth: int
    ) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """Map each key of the mapping `node` to its key and value nodes, applying `<<` merges."""
        self._count_node(node, depth)
        if not isinstance(node, yaml.MappingNode):
            raise self._make_error(node, "only mappings can be merged")
        members: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        key_offsets: dict[str, int] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._make_error(key, "a key must be text")
            if key.tag == _PLAIN_TAG and key.value == "<<":
                for merged in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    for name, member in self._collect_members(merged, pointer, depth + 1).items():
                        members.setdefault(name, member)
            elif key.value in key_offsets:
                duplicate_pointer = join_pointer(pointer, key.value)
                raise make_duplicate_key_error(
                    self._text, key.start_mark.index, key_offsets[key.value], duplicate_pointer
                )
            else:
                key_offsets[key.value], members[key.value] = key.start_mark.index, (key, value)
        return members

    def _convert_scalar(self, node: yaml.Node) -> Any:
        text = node.value
        if node.tag == f"{_TAG_PREFIX}str":
            return text
        if node.tag not in (
            _PLAIN_TAG,
            *(_TAG_PREFIX + name for name in ("null", "bool", "int", "float")),
        ):
            raise self._make_error(node, f"the tag {node.tag} has no meaning in JSON")
        if text in _CONSTANTS:
            return _CONSTANTS[text]
        if len(text) > _MAX_DIGITS and (
            _INTEGER.fullmatch(text) or _PREFIXED_INTEGER.fullmatch(text)
        ):
            raise self._make_error(node, "this number has too many digits")
        if _PREFIXED_INTEGER.fullmatch(text):
            return int(text, 0)
        is_number = _FLOAT.fullmatch(text)
        if _NOT_FINITE.fullmatch(text) or (is_number and math.isinf(float(text))):
            raise self._make_error(node, f"{text[:40]} is not a finite number")
        if _INTEGER.fullmatch(text):
            return int(text)
        return float(text) if is_number else text

    def _make_error(self, node: yaml.Node, cause: str, remedy: str | None = None) -> CompileError:
        return make_syntax_error(self._text, node.start_mark.index, cause, remedy)
