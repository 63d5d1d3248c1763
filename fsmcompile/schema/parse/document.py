"""Read a schema as JSON text and as a value, and build JSON pointers into it."""

import json
import math
from collections import Counter
from typing import Any

from fsmcompile.errors import BudgetError, CompileError
from fsmcompile.work import charge_work

MAX_CHARACTERS = 32 << 20
MAX_NESTING = 256
_CHARACTER_WORK, _CONTAINER_WORK = 40, 1000


def make_nesting_error(pointer: str | None = None) -> BudgetError:
    return BudgetError(
        f"the schema is nested more than {MAX_NESTING} levels deep",
        pointer=pointer,
        remedy="flatten it",
    )


def read_document(schema: object) -> tuple[str, Any]:
    """Return the compact JSON text and a deep copy of `schema`, which is text or a value."""
    try:
        text = schema if isinstance(schema, str) else _dump_compact(schema)
        if len(text) > MAX_CHARACTERS:
            raise BudgetError(
                f"the schema has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}"
            )
        container_count = text.count("{") + text.count("[")
        charge_work(_CHARACTER_WORK * len(text) + _CONTAINER_WORK * container_count)
        value = json.loads(
            text,
            object_pairs_hook=_make_object,
            parse_float=_parse_finite_float,
            parse_constant=_parse_finite_float,
        )
        return _dump_compact(value) if text is schema else text, value
    except json.JSONDecodeError as error:
        cause = f"the schema is not JSON: {error.msg}"
        raise CompileError(cause, line=error.lineno, column=error.colno) from None
    except (TypeError, ValueError) as error:
        raise CompileError(f"the schema is not JSON: {error}") from None
    except RecursionError:
        raise make_nesting_error() from None


def _dump_compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _make_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise CompileError(f"the key {key!r} is repeated in one object", remedy="keep one of them")
    return value


def _parse_finite_float(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def join_pointer(pointer: str, key: str | int) -> str:
    return f"{pointer}/{str(key).replace('~', '~0').replace('/', '~1')}"


def index_object_pointers(document: Any) -> dict[int, str]:
    """Return a map from the `id()` of each object in `document` to its JSON pointer."""
    pointers = {}
    pending = [("", document)]
    for pointer, value in pending:
        charge_work(_CONTAINER_WORK + _CHARACTER_WORK * len(pointer) // 8)
        if isinstance(value, dict):
            pointers[id(value)] = pointer
            pending += ((join_pointer(pointer, key), child) for key, child in value.items())
        elif isinstance(value, list):
            pending += ((join_pointer(pointer, key), child) for key, child in enumerate(value))
    return pointers
