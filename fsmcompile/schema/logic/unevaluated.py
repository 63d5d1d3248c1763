"""Translates `unevaluatedProperties` and `unevaluatedItems`.

Each subschema that applies in place produces an annotation, the keys or items that it evaluates,
under the condition that it is satisfied. All other keys or items must satisfy the keyword. This is
monotone in the conditions, so the result is a disjunction over subsets of conditions: all
conditions in the subset are true, and everything outside their annotations satisfies the keyword.
"""

from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Protocol, TypeVar

from fsmcompile.errors import BudgetError, CompileError
from fsmcompile.schema.logic.constraint import (
    ARRAY,
    OBJECT,
    Constraint,
    DeferredConstraint,
    unite_constraints,
)
from fsmcompile.schema.logic.formula import (
    FALSE,
    TRUE,
    Formula,
    make_conjunction,
    make_disjunction,
    make_set_test,
)
from fsmcompile.schema.logic.literals import (
    HasKey,
    make_all_properties_test,
    make_max_mismatches,
    make_property_test,
)
from fsmcompile.schema.parse.dialects import Draft
from fsmcompile.schema.parse.subschemas import Subschema
from fsmcompile.work import charge_work

Annotation = TypeVar("Annotation")

_MAX_CONDITIONS = 8
_PATH_ITEM_WORK = 2000


class TranslatorProtocol(Protocol):
    """The members of `SchemaTranslator` that this module uses."""

    cycle_result: Formula

    def get_constraint(self, subschema: Subschema) -> Constraint: ...
    def get_member_constraint(self, subschema: Subschema) -> Constraint: ...
    def constrain_other_keys(
        self, exempt: Formula, generated: Formula, value: Constraint
    ) -> Formula: ...
    def translate_key_patterns(self, schema: Subschema) -> list[Formula]: ...
    def report_unenforceable(self, keyword: str, pointer: str, error: CompileError) -> Formula: ...


def translate_properties(translator: TranslatorProtocol, schema: Subschema) -> Formula:
    """Return the formula for the `unevaluatedProperties` keyword of `schema`."""
    keyword = "unevaluatedProperties"
    value = translator.get_member_constraint(schema.keywords[keyword])
    conditions_by_key: dict[str, list[Formula]] = {}
    annotations: dict[Formula, list[Formula]] = {}
    applied, cycle_result = _collect_applied_subschemas(translator, schema, OBJECT)
    for subschema, condition in applied:
        for key in subschema.keywords.get("properties", ()):
            conditions_by_key.setdefault(key, []).append(condition)
        evaluates_all = "additionalProperties" in subschema.keywords or (
            keyword in subschema.keywords and subschema is not schema
        )
        if keys := [TRUE] if evaluates_all else translator.translate_key_patterns(subschema):
            annotations.setdefault(condition, []).extend(keys)

    def constrain_unevaluated(patterns: list[Formula]) -> Formula:
        # A declared key is evaluated if one of its conditions is true. Otherwise it is constrained
        # like any other key.
        return make_conjunction(
            [
                make_all_properties_test(
                    make_disjunction([make_set_test(conditions_by_key), *patterns]), value
                ),
                *(
                    make_disjunction([*conditions, _constrain_named_key(key, patterns, value)])
                    for key, conditions in conditions_by_key.items()
                ),
            ]
        )

    generation_hint = translator.constrain_other_keys(TRUE, TRUE, value)
    formula = _expand_condition_subsets(
        translator, schema, keyword, annotations, constrain_unevaluated
    )
    return make_conjunction([make_disjunction([formula, cycle_result]), generation_hint])


def _constrain_named_key(key: str, patterns: list[Formula], value: Constraint) -> Formula:
    return (
        make_all_properties_test(make_disjunction([make_set_test([key], False), *patterns]), value)
        if patterns
        else make_property_test(key, value)
    )


def translate_items(translator: TranslatorProtocol, schema: Subschema) -> Formula:
    """Return the formula for the `unevaluatedItems` keyword of `schema`."""
    keyword = "unevaluatedItems"
    value = translator.get_member_constraint(schema.keywords[keyword])
    # An annotation is a count of leading items, a constraint that selects items, or None for all.
    annotations: dict[Formula, list[int | Constraint | None]] = {}
    applied, cycle_result = _collect_applied_subschemas(translator, schema, ARRAY)
    for subschema, condition in applied:
        keywords = subschema.keywords
        subschema_annotations: list[int | Constraint | None] = []
        for name in filter(keywords.__contains__, ("prefixItems", "items")):
            is_prefix = isinstance(keywords[name], list)
            evaluates_all = not is_prefix or (name == "items" and "additionalItems" in keywords)
            subschema_annotations.append(None if evaluates_all else len(keywords[name]))
        if keyword in keywords and subschema is not schema:
            subschema_annotations.append(None)
        if "contains" in keywords and subschema.draft >= Draft.D2020:
            subschema_annotations.append(~~translator.get_member_constraint(keywords["contains"]))
        if subschema_annotations:
            annotations.setdefault(condition, []).extend(subschema_annotations)

    def constrain_unevaluated(selected: list[int | Constraint | None]) -> Formula:
        if None in selected:
            return TRUE
        start = max(
            (annotation for annotation in selected if isinstance(annotation, int)), default=0
        )
        matching = [annotation for annotation in selected if isinstance(annotation, Constraint)]
        return make_max_mismatches(
            start,
            DeferredConstraint(unite_constraints, (value, *matching)) if matching else value,
            0,
        )

    return make_disjunction(
        [
            _expand_condition_subsets(
                translator, schema, keyword, annotations, constrain_unevaluated
            ),
            cycle_result,
        ]
    )


def _expand_condition_subsets(
    translator: TranslatorProtocol,
    schema: Subschema,
    keyword: str,
    annotations: dict[Formula, list[Annotation]],
    constrain_unevaluated: Callable[[list[Annotation]], Formula],
) -> Formula:
    """Return the disjunction over all subsets of the conditions, which are keys of `annotations`.

    `constrain_unevaluated` returns the formula for the members outside a list of annotations.
    """
    unconditional = annotations.pop(TRUE, [])
    if len(annotations) > _MAX_CONDITIONS:
        error = BudgetError(f"{keyword} depends on more than {_MAX_CONDITIONS} conditions")
        return translator.report_unenforceable(keyword, f"{schema.pointer}/{keyword}", error)
    return make_disjunction(
        make_conjunction(
            [
                *subset,
                constrain_unevaluated(
                    unconditional
                    + [annotation for condition in subset for annotation in annotations[condition]]
                ),
            ]
        )
        for count in range(len(annotations) + 1)
        for subset in combinations(annotations, count)
    )


def _collect_applied_subschemas(
    translator: TranslatorProtocol, schema: Subschema, json_type: int
) -> tuple[list[tuple[Subschema, Formula]], Formula]:
    """Return `schema` and its in-place subschemas, each with the condition under which it applies.

    The second result is a formula for the annotations that are unknown because they are on a cycle,
    or FALSE if there is no cycle.
    """
    pending: list[tuple[tuple[Subschema, ...], Formula]] = [((schema,), TRUE)]
    cycle_result: Formula = FALSE
    for path, condition in pending:
        for child, guard in _iter_applied_children(translator, path[-1], json_type):
            charge_work(_PATH_ITEM_WORK * (len(path) + len(condition.literals)))
            if child in path:
                cycle_result = translator.cycle_result
            elif guard is not FALSE:
                pending.append(((*path, child), make_conjunction([condition, guard])))
    return [(path[-1], condition) for path, condition in pending], cycle_result


def _iter_applied_children(
    translator: TranslatorProtocol, parent: Subschema, json_type: int
) -> Iterator[tuple[Subschema, Formula]]:
    """Yield each direct in-place subschema of `parent`, with its condition for `json_type`."""

    def get_condition(child: Subschema) -> Formula:
        return (~~translator.get_constraint(child)).formulas_by_type[json_type]

    for name, value in parent.keywords.items():
        match name:
            case "$ref" | "$dynamicRef" | "$recursiveRef":
                yield value, TRUE
            case "allOf" | "anyOf" | "oneOf":
                yield from (
                    (branch, TRUE if name == "allOf" else get_condition(branch)) for branch in value
                )
            case "if":
                yield value, get_condition(value)
            case "then" | "else" if "if" in parent.keywords:
                condition = get_condition(parent.keywords["if"])
                yield value, condition if name == "then" else condition.negation
            case "dependencies" | "dependentSchemas" if json_type == OBJECT:
                for key, child in value.items():
                    if isinstance(child, Subschema):
                        yield child, HasKey(key, True)
