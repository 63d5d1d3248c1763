"""Find the user functions that Pydantic calls on a value. They may reject a generated value."""

import inspect
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from fsmcompile.schema.parse.dialects import VALIDATOR_KEYWORD
from fsmcompile.schema.pydantic.core_schemas import CoreSchema, is_pydantic_function
from fsmcompile.schema.pydantic.scalars import Schema, add_annotation


def annotate_validators(schema: Schema, core: CoreSchema) -> Schema:
    """Return `schema` annotated with the user validators of `core`, for the narrowings."""
    for function in iter_user_validators(core):
        function = getattr(function, "func", function)
        name = getattr(function, "__qualname__", type(function).__qualname__)
        name = name.rpartition("<locals>.")[2]
        schema = add_annotation(
            schema, VALIDATOR_KEYWORD, f"the Python validator {name} is not enforced"
        )
    return schema


def iter_user_validators(core: CoreSchema) -> Iterator[Any]:
    """Yield the user functions of `core` and its nested wrappers, down to the next named type."""
    functions = [core["discriminator"]] if callable(core.get("discriminator")) else []
    if core["type"].startswith("function-"):
        functions.append(_unwrap_user_function(core["function"]["function"]))
        if "schema" in core and "ref" not in core["schema"]:
            yield from iter_user_validators(core["schema"])
    if core["type"] == "chain":  # The first step is annotated in a separate subschema.
        functions += [
            function for step in core["steps"][1:] for function in iter_user_validators(step)
        ]
    if core.get("custom_init"):
        functions.append(core["cls"].__init__)
    if hook := core.get("post_init"):
        functions.append(getattr(core["cls"], "__post_init__" if hook is True else hook))
    yield from filter(_is_user_function, functions)


def _unwrap_user_function(function: Any) -> Any:
    """Return the user's predicate, V1 validator or encoder that `function` wraps, or `function`."""
    if not is_pydantic_function(function):
        return function
    if inspect.isfunction(function):
        closure = inspect.getclosurevars(function).nonlocals
        if function.__module__.endswith("._decorators_v1"):
            return next(filter(callable, closure.values()))
        return getattr(closure.get("annotation"), "func", function)
    return getattr(getattr(function, "__self__", None), "encoder", function)


def _is_user_function(function: Any) -> bool:
    if isinstance(
        function, attrgetter
    ):  # Pydantic's getter of an enum's value, for use_enum_values.
        return False
    is_pipeline_step = getattr(function, "__module__", None) == "pydantic.experimental.pipeline"
    return is_pipeline_step or not is_pydantic_function(function)
