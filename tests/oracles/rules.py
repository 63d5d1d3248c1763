"""A byte-level interpreter of the generated language, written from the documentation.

It shares no code with the compiler: key order, counts, depth and whitespace are derived from the
schema. It supports `type`, `enum`, `anyOf`, `$ref` to the root, `properties`, `required`,
`additionalProperties`, `items`, `minItems`, `maxItems`, `uniqueItems` and string lengths.

A *stack* is a tuple of tasks that remain to be read, and a state is a set of stacks. Every stack
that the interpreter creates can be completed.
"""

import json
from functools import cache

import numpy as np
import regex

_PLAIN = (
    rb"[ !#-\[\]-\x7f]|[\xc2-\xdf][\x80-\xbf]|\xe0[\xa0-\xbf][\x80-\xbf]|\xed[\x80-\x9f][\x80-\xbf]"
    rb"|[\xe1-\xec\xee\xef][\x80-\xbf]{2}|\xf0[\x90-\xbf][\x80-\xbf]{2}|[\xf1-\xf3][\x80-\xbf]{3}"
    rb'|\xf4[\x80-\x8f][\x80-\xbf]{2}|\\["\\bfnrt]'
)
_DUMPED = regex.compile(_PLAIN + rb"|\\u00(0[0-7bef]|1[0-9a-f])")
_ESCAPED = regex.compile(
    _PLAIN + rb"|\\/|\\u(?i:[0-9a-cef][0-9a-f]{3}|d[0-7][0-9a-f]{2})"
    rb"|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})"
)
WHITESPACE = ("whitespace", "", 0)
FREE_FORM_SCHEMAS = [
    {"enum": [None, True, False]},
    {"type": "number"},
    {"type": "string"},
    {"type": "array"},
    {"type": "object"},
]


def _make_text_task(value):
    return ("text", json.dumps(value, ensure_ascii=False).encode())


class ReferenceLanguage:
    def __init__(self, schema, options):
        self._root, self._options = schema, options
        self._schemas = {}
        self._stack_sets, self._state_ids = [frozenset()], {frozenset(): 0}
        self._table = np.full((1024, 256), -1)
        self._table[0] = 0
        self._advance_stack = cache(self._advance_stack)
        self.start = self._intern_state(
            {(("whitespace", "first", 0), self._make_value_task(schema, (0, 0)))}
        )

    def compute_next_states(self, state, vocabulary):
        """Return the successor of `state` for each token of `vocabulary`; 0 means rejected."""
        lengths = np.diff(vocabulary.offsets)
        next_states = np.where(lengths > 0, state, 0)
        for position in range(lengths.max()):
            tokens = np.flatnonzero((next_states != 0) & (lengths > position))
            next_bytes = vocabulary.data[vocabulary.offsets[tokens] + position]
            unknown = self._table[next_states[tokens], next_bytes] < 0
            for source, byte in set(
                zip(next_states[tokens][unknown], next_bytes[unknown].tolist(), strict=True)
            ):
                stacks = {
                    successor
                    for stack in self._stack_sets[source]
                    for successor in self._advance_stack(stack, byte)
                }
                self._table[source, byte] = self._intern_state(stacks)
            next_states[tokens] = self._table[next_states[tokens], next_bytes]
        return next_states

    def is_accepting(self, state):
        return any(not stack or self._can_end(*stack) for stack in self._stack_sets[state])

    def _can_end(self, task, *tail):
        return task[0] == "number" and not tail and self._match_number(*task[1:], partial=False)

    def _intern_state(self, stacks):
        stacks = frozenset(stacks)
        if self._state_ids.setdefault(stacks, len(self._stack_sets)) == len(self._stack_sets):
            self._stack_sets.append(stacks)
            if len(self._stack_sets) > len(self._table):
                self._table = np.pad(
                    self._table, ((0, len(self._table)), (0, 0)), constant_values=-1
                )
        return self._state_ids[stacks]

    def _make_value_task(self, schema, depths):
        """Return a task for `schema`. `depths` counts followed references and free-form levels."""
        self._schemas[id(schema)] = schema
        return ("value", id(schema), depths)

    def _list_alternatives(self, schema, depths):
        """Return the (schema, depths) pairs, without `$ref` or `anyOf`, that a value may match."""
        reference_depth, free_form_depth = depths
        if schema is True:
            can_nest = free_form_depth < self._options.depth
            return [
                (alternative, (0, free_form_depth + 1))
                for alternative in FREE_FORM_SCHEMAS[: 5 if can_nest else 3]
            ]
        if "$ref" in schema:
            alternatives = self._list_alternatives(self._root, (reference_depth + 1, 0))
        elif "anyOf" in schema:
            alternatives = [
                alternative
                for branch in schema["anyOf"]
                for alternative in self._list_alternatives(branch, depths)
            ]
        else:
            alternatives = [(schema, depths)]
        return [alternative for alternative in alternatives if self._can_finish(*alternative)]

    def _can_finish(self, schema, depths):
        if schema.get("type") not in ("array", "object"):
            return True
        required_children = [schema["properties"][key] for key in schema.get("required", ())]
        required_children += [schema["items"]] if schema.get("minItems") else []
        return depths[0] <= self._options.depth and all(
            self._list_alternatives(child, depths) for child in required_children
        )

    def _advance_stack(self, stack, byte):
        return (
            list(getattr(self, f"_read_{stack[0][0]}")(*stack[0][1:], stack[1:], byte))
            if stack
            else []
        )

    def _read_text(self, text, tail, byte):
        if text[0] == byte:
            yield (("text", text[1:]), *tail) if text[1:] else tail

    def _read_whitespace(self, phase, count, tail, byte):
        first = {" ": " ", "\n": "blank", "\r": "blank\r"}
        next_phase = {
            "first": first,
            "blank\r": {"\n": "blank"},
            "blank": {"\n": "\n", "\r": "\r", " ": "\n", "\t": "\n"},
            "": {" ": " ", "\n": "\n", "\r": "\r"},
            "\r": {"\n": "\n"},
            "\n": {" ": "\n", "\t": "\n"},
            " ": {},
        }[phase].get(chr(byte))
        if byte not in b" \t\r\n":
            if not phase.endswith("\r") and not (phase == "\n" and byte in b",:"):
                yield from self._advance_stack(tail, byte)
        elif (
            next_phase
            and count + 1 + next_phase.endswith("\r") <= self._options.max_whitespace
            and (
                next_phase == " "
                or any(self._advance_stack(tail, next_byte) for next_byte in b'{}[]"-123456789tfn0')
            )
        ):
            yield (("whitespace", next_phase, count + 1), *tail)

    def _read_value(self, schema_id, depths, tail, byte):
        for schema, inner_depths in self._list_alternatives(self._schemas[schema_id], depths):
            json_type, schema_id = (
                schema.get("type"),
                self._make_value_task(schema, inner_depths)[1],
            )
            if "enum" in schema:
                for value in schema["enum"]:
                    yield from self._advance_stack((_make_text_task(value), *tail), byte)
            elif json_type in ("integer", "number"):
                yield from self._read_number(json_type, b"", tail, byte)
            elif json_type == "string" and byte == ord('"'):
                yield (("string", schema.get("minLength", 0), schema.get("maxLength"), b""), *tail)
            elif (json_type, chr(byte)) in (("array", "["), ("object", "{")):
                yield (WHITESPACE, (json_type, schema_id, inner_depths, (), "first"), *tail)

    def _match_number(self, json_type, text, partial):
        max_digits = self._options.max_digits
        exponents = "|".join(map(str, range(309 - max_digits)))
        suffix = rf"(\.\d+)?([eE](-\d+|\+?0*({exponents})))?" if json_type == "number" else ""
        fits = not regex.search(rf"\d{{{max_digits + 1}}}".encode(), text)
        return fits and regex.fullmatch(rf"-?(0|[1-9]\d*){suffix}".encode(), text, partial=partial)

    def _read_number(self, json_type, text, tail, byte):
        if self._match_number(json_type, text + bytes([byte]), partial=True):
            yield (("number", json_type, text + bytes([byte])), *tail)
        elif self._match_number(json_type, text, partial=False):
            yield from self._advance_stack(tail, byte)

    def _read_string(self, min_count, max_count, pending, tail, byte):
        if byte == ord('"') and not pending:
            yield from [tail] if not min_count else []
        elif max_count != 0 and (
            match := _ESCAPED.fullmatch(pending + bytes([byte]), partial=True)
        ):
            if match.partial:
                yield (("string", min_count, max_count, match[0]), *tail)
            else:
                yield (("string", max(min_count - 1, 0), max_count and max_count - 1, b""), *tail)

    def _read_key(self, names, pattern, pending, tail, byte):
        """Read a byte of an undeclared key. `names` are the suffixes of matching declared keys."""
        suffixes = frozenset(name[1:] for name in names if name[0] == byte)
        if byte == ord('"') and not pending:
            yield from [tail] if not suffixes else []
        elif match := pattern.fullmatch(pending + bytes([byte]), partial=True):
            yield (("key", suffixes, pattern, match[0] if match.partial else b""), *tail)

    def _read_container(self, members, can_close, phase, task, terminator, tail, byte):
        if phase != "member" and byte == ord(terminator) and can_close:
            yield tail
        elif phase == "after":
            yield from (
                [(WHITESPACE, (*task, "member"), *tail)] if byte == ord(",") and members else []
            )
        else:
            for tasks, emitted in members:
                yield from self._advance_stack(
                    (*tasks, WHITESPACE, (*task[:3], emitted, "after"), *tail), byte
                )

    def _read_array(self, schema_id, depths, emitted, phase, tail, byte):
        schema = self._schemas[schema_id]
        item, min_count = schema.get("items", True), schema.get("minItems", 0)
        if len(emitted) == schema.get("maxItems") or not self._list_alternatives(item, depths):
            members = []
        elif schema.get("uniqueItems"):
            unused = [
                _make_text_task(value)
                for value in item["enum"]
                if _make_text_task(value) not in emitted
            ]
            members = [((task,), tuple(sorted([*emitted, task]))) for task in unused]
        else:
            counted = len(emitted) < schema.get("maxItems", min_count)
            members = [((self._make_value_task(item, depths),), emitted + (0,) * counted)]
        task = "array", schema_id, depths, emitted
        yield from self._read_container(
            members, len(emitted) >= min_count, phase, task, "]", tail, byte
        )

    def _read_object(self, schema_id, depths, emitted, phase, tail, byte):
        schema, order = self._schemas[schema_id], self._options.property_order
        declared, required = schema.get("properties", {}), schema.get("required", ())
        keys, missing = list(declared), set(required) - set(emitted)
        is_open = not declared or self._options.extra_properties
        additional = schema.get("additionalProperties", is_open)

        def make_member_tasks(key, value):
            return (
                *key,
                WHITESPACE,
                ("text", b":"),
                WHITESPACE,
                self._make_value_task(value, depths),
            )

        members = []
        for index, key in enumerate(keys):
            is_blocked = order != "any" and missing & set(keys[:index])
            is_skipped = order == "declared" and {*keys[index:], None} & set(emitted)
            if not (is_blocked or is_skipped or key in emitted) and self._list_alternatives(
                declared[key], depths
            ):
                members.append(
                    (
                        make_member_tasks([_make_text_task(key)], declared[key]),
                        tuple(sorted([*emitted, key], key=str)),
                    )
                )
        if (
            additional
            and (order == "any" or not missing)
            and self._list_alternatives(additional, depths)
        ):
            names = frozenset(_make_text_task(key)[1][1:] for key in keys)
            key = ("text", b'"'), ("key", names, _DUMPED if keys else _ESCAPED, b"")
            members.append(
                (make_member_tasks(key, additional), tuple(sorted({*emitted, None}, key=str)))
            )
        task = "object", schema_id, depths, emitted
        yield from self._read_container(members, not missing, phase, task, "}", tail, byte)
