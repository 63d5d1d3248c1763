"""Convert Pydantic models, dataclasses and TypedDicts to JSON Schemas.

Pydantic's own schema is more permissive than its validation: a `Decimal` is any string, a union's
tag may be omitted, and a date's bounds are dropped. For Pydantic's built-in types and constraints,
the schema generated here is never more permissive; a type for which that is impossible raises
`UnsupportedError`. A validator written in Python is not enforced, and is named in an annotation.

Pydantic is an optional dependency, and is imported on the first call.
"""

from typing import Any

from fsmcompile.errors import CompileError


def build_model_schema(model: Any) -> dict[str, Any]:
    """Return a JSON Schema whose instances pass `TypeAdapter(model).validate_json`.

    Integers must be written without a fraction or an exponent, which JSON Schema cannot express.

    Raises:
        CompileError: Pydantic is not installed, or `model` has no JSON Schema.
        UnsupportedError: a field's validity depends on more than a schema can state.
    """
    name = getattr(model, "__name__", repr(model))
    try:
        from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter
        from pydantic_core import SchemaError
    except ImportError as error:
        raise CompileError(
            f"compiling the type {name} needs Pydantic", remedy="install lmfe-compile[pydantic]"
        ) from error
    from fsmcompile.schema.pydantic.generator import SoundSchemaGenerator

    try:
        return TypeAdapter(model).json_schema(schema_generator=SoundSchemaGenerator)
    except (PydanticUserError, PydanticUndefinedAnnotation, SchemaError, ImportError) as error:
        reason = " ".join(str(error).partition("\n\n")[0].split())
        raise CompileError(f"{name} has no JSON Schema: {reason}") from error
