"""Translates subschemas to constraints, keyword by keyword.

The constraint of a recursive item or property is deferred. A cycle of subschemas that all apply to
the same value consumes no input, so its result is uncertain and nothing is generated for it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fsmcompile.errors import BudgetError, CompileError, UnsupportedError
from fsmcompile.options import Options
from fsmcompile.regex import Dialect, compile_pattern
from fsmcompile.schema.logic import unevaluated
from fsmcompile.schema.logic.constants import make_enum_constraint
from fsmcompile.schema.logic.constraint import (
    ANYTHING,
    ARRAY,
    IS_FALSE,
    IS_NULL,
    IS_TRUE,
    NOTHING,
    NUMBER,
    OBJECT,
    STRING,
    TYPES,
    UNCERTAIN,
    WAIVED,
    Constraint,
    DeferredConstraint,
    ExplicitConstraint,
    intersect_constraints,
    make_one_of_constraint,
    make_uniform_constraint,
    unite_constraints,
)
from fsmcompile.schema.logic.discriminator import get_tag_key, make_tag_constraints
from fsmcompile.schema.logic.formats import FORMATS
from fsmcompile.schema.logic.formula import (
    FALSE,
    TRUE,
    Formula,
    make_conjunction,
    make_disjunction,
    make_set_test,
)
from fsmcompile.schema.logic.literals import (
    INTEGRAL,
    AdditionalKeys,
    DeclaredKeys,
    HasKey,
    Matches,
    MaxSize,
    MentionedKeys,
    MultipleOf,
    NoFraction,
    PropertySatisfies,
    UniqueItems,
    make_all_properties_test,
    make_item_test,
    make_max_mismatches,
    make_min_matches,
    make_min_size,
    make_number_bound,
    make_property_test,
    to_decimal_fraction,
)
from fsmcompile.schema.parse.dialects import Draft
from fsmcompile.schema.parse.document import join_pointer
from fsmcompile.schema.parse.subschemas import Subschema
from fsmcompile.schema.report import Report
from fsmcompile.work import get_remaining_work, limit_attempt

TypedFormulas = Iterator[tuple[int, Formula]]

_TYPES_BY_NAME = {
    "null": (IS_NULL,),
    "boolean": (IS_FALSE, IS_TRUE),
    "integer": (NUMBER,),
    "number": (NUMBER,),
    "string": (STRING,),
    "array": (ARRAY,),
    "object": (OBJECT,),
}
_TYPE_BY_SIZE_SUFFIX = {"Length": STRING, "Items": ARRAY, "Properties": OBJECT}
_INTEGER_FORMATS = {"uint": range(1 << 64)} | {
    f"{sign}int{bits}": range(minimum, minimum + (1 << bits))
    for bits in (8, 16, 32, 64)
    for sign, minimum in (("u", 0), ("", -(1 << bits - 1)))
}


@dataclass(frozen=True)
class TranslationSettings:
    """The parameters of a translation.

    Attributes:
        source_length: the length of the schema's text, in characters.
        cycle_result: the formula that replaces a reference that closes a cycle. Unless it is
            `UNCERTAIN`, it also replaces cycles through items and properties.
        uncertain_format_result: the formula for a string that only its format's outer DFA accepts.
    """

    options: Options
    report: Report
    source_length: int
    cycle_result: Formula = UNCERTAIN
    uncertain_format_result: Formula = UNCERTAIN


class SchemaTranslator:
    """Computes and caches the constraint of every subschema."""

    def __init__(self, subschemas: list[Subschema], settings: TranslationSettings) -> None:
        self.constraints: dict[Subschema, Constraint] = {}
        self.settings, self.cycle_result = settings, settings.cycle_result
        self._options = settings.options
        self._report = settings.report
        self._in_progress: set[Subschema] = set()
        for subschema in subschemas:
            self.get_constraint(subschema)

    def get_constraint(self, subschema: Subschema) -> Constraint:
        """Return the constraint of `subschema`, which applies to the current value."""
        if subschema in self._in_progress:
            return make_uniform_constraint(self.cycle_result)
        if subschema not in self.constraints:
            self._in_progress.add(subschema)
            self.constraints[subschema] = self._translate_subschema(subschema)
            self._in_progress.remove(subschema)
        return self.constraints[subschema]

    def get_member_constraint(self, subschema: Subschema) -> Constraint:
        """Return the constraint of `subschema`, which applies to an item or a property."""
        is_deferred = subschema.recursive and self.cycle_result is UNCERTAIN
        return (
            DeferredConstraint(self.get_constraint, subschema)
            if is_deferred
            else self.get_constraint(subschema)
        )

    def _translate_subschema(self, schema: Subschema) -> Constraint:
        by_type: list[list[Formula]] = [[] for _ in TYPES]
        for name, value in schema.keywords.items():
            for json_type, formula in self._translate_keyword(schema, name, value):
                by_type[json_type].append(formula)
        if schema.keywords.get("nullable") is True and self._should_apply_nullable(schema):
            by_type[IS_NULL].clear()
        return ExplicitConstraint(
            tuple([make_conjunction(formulas) if formulas else TRUE for formulas in by_type])
        )

    def _should_apply_nullable(self, schema: Subschema) -> bool:
        pointer, nullable = f"{schema.pointer}/nullable", self._options.nullable
        if nullable or (nullable is None and schema.draft is Draft.UNSTATED):
            self._report.record_narrowing("dialect", pointer, "nullable is read as allowing null")
            return True
        detail = "nullable is OpenAPI's keyword, so null is not generated"
        self._report.record_narrowing("ignored", pointer, detail, "nullable")
        return False

    def _translate_keyword(self, schema: Subschema, name: str, value: Any) -> TypedFormulas:
        """Yield the (JSON type, formula) pairs that the keyword `name` of `schema` contributes."""
        match name:
            case "type":
                yield from self._translate_type(
                    schema, [value] if isinstance(value, str) else value
                )
            case "properties":
                is_closed = bool(value) and "additionalProperties" not in schema.keywords
                yield OBJECT, DeclaredKeys(tuple(value), is_closed)
                for key, child in value.items():
                    yield OBJECT, make_property_test(key, self.get_member_constraint(child))
            case "required":
                key_tests = [HasKey(key, True) for key in value]
                yield OBJECT, make_conjunction([MentionedKeys(tuple(value)), *key_tests])
            case "$ref" | "$dynamicRef" | "$recursiveRef":
                yield from enumerate(self.get_constraint(value).formulas_by_type)
            case "enum" | "const":
                constraint = make_enum_constraint(value if name == "enum" else [value])
                yield from enumerate(constraint.formulas_by_type)
            case "additionalProperties" | "patternProperties" | "propertyNames":
                yield OBJECT, self._translate_key_rule(schema, name, value)
            case "items" | "prefixItems" | "additionalItems":
                yield ARRAY, self._translate_items(schema, name, value)
            case "allOf":
                constraint = intersect_constraints([self.get_constraint(child) for child in value])
                yield from enumerate(constraint.formulas_by_type)
            case "anyOf" | "oneOf":
                branches = [self.get_constraint(child) for child in value]
                if tags := make_tag_constraints(schema, value):
                    branches = [
                        intersect_constraints(pair) for pair in zip(branches, tags, strict=True)
                    ]
                combine = unite_constraints if name == "anyOf" else make_one_of_constraint
                yield from enumerate(combine(branches).formulas_by_type)
            case "not" | "if":
                operand = self.get_constraint(value)
                constraint = (
                    ~operand if name == "not" else self._translate_conditional(schema, operand)
                )
                yield from enumerate(constraint.formulas_by_type)
                if keys := tuple(_iter_named_keys(operand.formulas_by_type[OBJECT])):
                    yield OBJECT, MentionedKeys(keys)
            case "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum":
                if not isinstance(value, bool):
                    sign = 1 if name.endswith("inimum") else -1
                    is_exclusive = schema.keywords.get(f"exclusive{name.capitalize()}") is True
                    yield (
                        NUMBER,
                        make_number_bound(sign, value, is_exclusive or name.startswith("ex")),
                    )
            case "multipleOf":
                yield NUMBER, MultipleOf(to_decimal_fraction(value), True)
            case "minLength" | "minItems" | "minProperties":
                yield _TYPE_BY_SIZE_SUFFIX[name[3:]], make_min_size(int(value))
            case "maxLength" | "maxItems" | "maxProperties":
                yield _TYPE_BY_SIZE_SUFFIX[name[3:]], MaxSize(int(value))
            case "pattern":
                yield STRING, self.translate_pattern(value, name, f"{schema.pointer}/pattern")
            case "format":
                yield from self._translate_format(value, f"{schema.pointer}/format")
            case "contains":
                contained = self.get_member_constraint(value)
                yield (
                    ARRAY,
                    make_min_matches(0, contained, int(schema.keywords.get("minContains", 1))),
                )
                if "maxContains" in schema.keywords:
                    max_count = int(schema.keywords["maxContains"])
                    yield ARRAY, make_max_mismatches(0, ~contained, max_count)
            case "uniqueItems" if value:
                yield ARRAY, UniqueItems(True, f"{schema.pointer}/uniqueItems")
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                for key, dependency in value.items():
                    yield OBJECT, self._translate_dependency(schema, key, dependency)
            case "unevaluatedProperties":
                yield OBJECT, unevaluated.translate_properties(self, schema)
            case "unevaluatedItems":
                yield ARRAY, unevaluated.translate_items(self, schema)
            case "discriminator" if (tag := get_tag_key(value)) is not None:
                detail = f"the discriminator is read as requiring {tag!r}, which names the branch"
                self._report.record_narrowing("dialect", f"{schema.pointer}/discriminator", detail)
                yield OBJECT, make_conjunction([MentionedKeys((tag,)), HasKey(tag, True)])
            case "nullable" | "then" | "else" | "minContains" | "maxContains":
                pass  # These only modify another keyword.
            case _:
                assert name in ("uniqueItems", "discriminator"), (
                    f"keyword {name!r} has no translation"
                )

    def _translate_type(self, schema: Subschema, names: list[str]) -> TypedFormulas:
        allowed = {json_type for name in names for json_type in _TYPES_BY_NAME[name]}
        yield from ((json_type, FALSE) for json_type in TYPES if json_type not in allowed)
        if "integer" in names and "number" not in names:
            # After draft 4, 1.0 is a valid integer. It is not generated, so its result is
            # uncertain.
            fraction = (
                FALSE if schema.draft is Draft.D4 else make_conjunction([INTEGRAL, UNCERTAIN])
            )
            yield NUMBER, make_disjunction([NoFraction(True), fraction])

    def _translate_conditional(self, schema: Subschema, condition: Constraint) -> Constraint:
        then, otherwise = (
            self.get_constraint(schema.keywords[name]) if name in schema.keywords else ANYTHING
            for name in ("then", "else")
        )
        if then is otherwise:
            return then
        return unite_constraints(
            [
                intersect_constraints([~~condition, then]),
                intersect_constraints([~condition, otherwise]),
            ]
        )

    def _translate_dependency(self, schema: Subschema, key: str, dependency: Any) -> Formula:
        mentioned_keys: tuple[str, ...]
        if isinstance(dependency, Subschema):
            mentioned_keys, consequence = (
                (key,),
                self.get_constraint(dependency).formulas_by_type[OBJECT],
            )
        else:
            mentioned_keys = (key, *dependency)
            consequence = make_conjunction(HasKey(required, True) for required in dependency)
        return make_conjunction(
            [MentionedKeys(mentioned_keys), make_disjunction([HasKey(key, False), consequence])]
        )

    def _translate_items(self, schema: Subschema, name: str, value: Any) -> Formula:
        if isinstance(value, list):
            return make_conjunction(
                make_item_test(index, self.get_member_constraint(child))
                for index, child in enumerate(value)
            )
        prefix = schema.keywords.get("prefixItems" if name == "items" else "items")
        if isinstance(prefix, list):
            return make_max_mismatches(len(prefix), self.get_member_constraint(value), 0)
        return (
            make_max_mismatches(0, self.get_member_constraint(value), 0)
            if name == "items"
            else TRUE
        )

    def _translate_key_rule(self, schema: Subschema, name: str, value: Any) -> Formula:
        if name == "propertyNames":
            return make_all_properties_test(
                self.get_constraint(value).formulas_by_type[STRING], NOTHING
            )
        patterns = self.translate_key_patterns(schema)
        if name == "patternProperties":
            return make_conjunction(
                self.constrain_other_keys(keys.negation, keys, self.get_member_constraint(child))
                for keys, child in zip(patterns, value.values(), strict=True)
            )
        exempt = make_disjunction([make_set_test(schema.keywords.get("properties", ())), *patterns])
        return self.constrain_other_keys(exempt, TRUE, self.get_member_constraint(value))

    @staticmethod
    def constrain_other_keys(exempt: Formula, generated: Formula, value: Constraint) -> Formula:
        """Apply `value` to the keys outside `exempt`; add a hint to emit those in `generated`."""
        return make_conjunction(
            [
                make_all_properties_test(exempt, value),
                TRUE if value is NOTHING else AdditionalKeys(generated),
            ]
        )

    def translate_key_patterns(self, schema: Subschema) -> list[Formula]:
        pointer = f"{schema.pointer}/patternProperties"
        return [
            self.translate_pattern(source, "patternProperties", join_pointer(pointer, source))
            for source in schema.keywords.get("patternProperties", ())
        ]

    def translate_pattern(self, source: str, keyword: str, pointer: str) -> Formula:
        is_waivable = keyword in self._options.unenforced
        try:
            with limit_attempt(get_remaining_work() // (2 if is_waivable else 1)):
                pattern = compile_pattern(source, Dialect.ECMA, self._options.max_states)
        except (UnsupportedError, BudgetError) as error:
            if not get_remaining_work():
                self._report.raise_errors()
                raise error.attach_pointer(pointer) from None
            return self.report_unenforceable(keyword, pointer, error)
        except CompileError as error:
            self._report.record_error(error.attach_pointer(pointer))
            return WAIVED
        limit = TRUE if pattern.max_length is None else MaxSize(pattern.max_length)
        return make_conjunction([Matches(pattern.dfa, True), limit])

    def report_unenforceable(self, keyword: str, pointer: str, error: CompileError) -> Formula:
        self._report.record_unenforceable(
            keyword, error.attach_pointer(pointer), self._options.unenforced
        )
        return WAIVED

    def _translate_format(self, name: str, pointer: str) -> TypedFormulas:
        if values := _INTEGER_FORMATS.get(name):
            bounds = [
                make_number_bound(1, values.start, False),
                make_number_bound(-1, values.stop, True),
            ]
            yield NUMBER, make_disjunction([make_conjunction([INTEGRAL, *bounds]), UNCERTAIN])
        elif string_format := FORMATS.get(name):
            limit = TRUE if string_format.max_length is None else MaxSize(string_format.max_length)
            valid = make_conjunction([Matches(string_format.inner_dfa, True), limit])
            accepted = make_disjunction([valid, self.settings.uncertain_format_result])
            yield STRING, make_conjunction([Matches(string_format.outer_dfa, True), accepted])
            if string_format.note:
                self._report.record_narrowing("format", pointer, f"{name}: {string_format.note}")
        else:
            self._report.record_narrowing("ignored", pointer, f"the format {name!r} is unknown")


def _iter_named_keys(formula: Formula) -> Iterator[str]:
    for literal in formula.literals:
        if isinstance(literal, HasKey | PropertySatisfies):
            yield literal.key
        elif isinstance(literal, DeclaredKeys):
            yield from literal.keys
