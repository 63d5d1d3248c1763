"""Builds a schema's fragment, retrying with tighter bounds to meet the state and work limits."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from referencing import Registry

from fsmcompile.automata.words import Word
from fsmcompile.errors import BoundsError, BudgetError, CompileError, UnsatisfiableError
from fsmcompile.fragments.fragment import Fragment
from fsmcompile.options import Options, relax_options
from fsmcompile.schema.build.context import AttemptBounds, StateLimitError
from fsmcompile.schema.build.punctuation.styles import JSON, Style
from fsmcompile.schema.build.queries import Query
from fsmcompile.schema.build.values import ValueBuilder
from fsmcompile.schema.logic.constraint import WAIVED, Constraint
from fsmcompile.schema.logic.keywords import SchemaTranslator, TranslationSettings
from fsmcompile.schema.parse.document import make_nesting_error
from fsmcompile.schema.parse.subschemas import Subschema, read_subschemas
from fsmcompile.schema.report import Report
from fsmcompile.work import WorkLimitError, get_remaining_work, limit_attempt
from fsmruntime.garbage_collection import disable_gc
from fsmruntime.metadata import Narrowing

MAX_REPORTED_COSTS = 10
_WORK_PER_CHARACTER = 10_000

# The narrowings that can make a schema's language empty, grouped by how each is relaxed: through an
# option, by assuming that an uncertain result is true, or not at all.
_OPTIONS_BY_NARROWING = {
    "closed": ["extra_properties"],
    "size": ["max_items", "max_length"],
    "magnitude": ["max_digits"],
}
_SETTINGS_BY_NARROWING: dict[str, dict[str, Any]] = {
    "recursion": {"cycle_result": WAIVED},
    "format": {"uncertain_format_result": WAIVED},
}
_FIXED_NARROWINGS = ("magnitude", "repeats", "length", "unique", "surrogate", "subset")


class CompiledSchema(NamedTuple):
    """A schema's fragment, its narrowings, and the state counts of its largest subschemas."""

    fragment: Fragment  # reads the value and exits through port 0
    narrowings: list[Narrowing]
    costs: list[tuple[str, int]]


@disable_gc()
def compile_schema_fragment(
    document: Any,
    source_length: int,
    options: Options,
    registry: Registry[Any],
    base_uri: str,
    style: Style = JSON,
    terminators: tuple[Word, ...] = (),
) -> CompiledSchema:
    """Compile the schema `document`, whose text has `source_length` characters, to a fragment.

    `registry` and `base_uri` resolve references. In a markup `style` the value is an object, and
    the fragment also reads one of `terminators` after it.
    """
    settings = TranslationSettings(options, Report(), source_length)
    try:
        subschemas = read_subschemas(document, registry, base_uri, settings.report)
        make_compiler = partial(_SchemaCompiler, subschemas, style, terminators)
        fragment, narrowings, builder = make_compiler(settings).compile_within_limits()
        if fragment is None:
            raise _diagnose_empty_language(make_compiler, settings, narrowings)
    except RecursionError:
        raise make_nesting_error() from None
    return CompiledSchema(fragment, narrowings, builder.costs[:MAX_REPORTED_COSTS])


def _diagnose_empty_language(
    make_compiler: Callable[[TranslationSettings], "_SchemaCompiler"],
    settings: TranslationSettings,
    narrowings: list[Narrowing],
) -> CompileError:
    """Return the error for a schema that generates no value.

    The narrowings are relaxed cumulatively, and the error names the first whose relaxation makes
    the language non-empty.
    """
    untried = {*_OPTIONS_BY_NARROWING, *_SETTINGS_BY_NARROWING}
    while narrowing := next((entry for entry in narrowings if entry.kind in untried), None):
        untried.remove(narrowing.kind)
        options = relax_options(settings.options, *_OPTIONS_BY_NARROWING.get(narrowing.kind, ()))
        settings = replace(
            settings, options=options, **_SETTINGS_BY_NARROWING.get(narrowing.kind, {})
        )
        try:
            fragment, narrowings, _ = make_compiler(settings).compile_within_limits()
        except BudgetError:
            return _make_bounds_error(narrowing)  # Undecided, so this narrowing may be the cause.
        if fragment is not None:
            return _make_bounds_error(narrowing)
    if narrowing := next((entry for entry in narrowings if entry.kind in _FIXED_NARROWINGS), None):
        return _make_bounds_error(narrowing)
    return UnsatisfiableError("no value satisfies the schema", pointer="")


def _make_bounds_error(narrowing: Narrowing) -> BoundsError:
    remedy = narrowing.option and f"change {narrowing.option}"
    if narrowing.kind == "recursion":
        remedy = "the recursion has no base case"
    cause = f"no value within the bounds satisfies the schema: {narrowing.detail}"
    return BoundsError(cause, pointer=narrowing.pointer, remedy=remedy)


def _tighten_bounds(bounds: AttemptBounds) -> AttemptBounds | None:
    """Return the next bounds to try, or None. The least restrictive changes come first."""
    if bounds.order == "any":
        return replace(bounds, order="required")
    if not bounds.prunes_branches:
        return replace(bounds, prunes_branches=True)
    if bounds.order == "required":
        return replace(bounds, order="declared")
    return replace(bounds, extra_properties=False) if bounds.extra_properties else None


class _SchemaCompiler:
    """Translates the subschemas once, and builds their fragments under successive bounds."""

    def __init__(
        self,
        subschemas: list[Subschema],
        style: Style,
        terminators: tuple[Word, ...],
        settings: TranslationSettings,
    ) -> None:
        self._style, self._terminators = style, terminators
        self._options, self._report = settings.options, settings.report
        self._translator = SchemaTranslator(subschemas, settings)
        self._report.raise_errors()
        self._root = self._translator.get_constraint(subschemas[-1])
        self._cycle_pointers = [
            subschema.pointer for subschema in subschemas if subschema.closes_cycle
        ]
        self._pointers: dict[Constraint, list[str]] = {}
        for subschema in subschemas:
            if subschema.keywords.keys() != {"$ref"}:
                constraint = self._translator.get_constraint(subschema)
                self._pointers.setdefault(constraint, []).append(subschema.pointer)

    def compile_within_limits(self) -> tuple[Fragment | None, list[Narrowing], ValueBuilder]:
        """Return the fragment (None if the language is empty), its narrowings and its builder."""
        options, limit_error = self._options, None
        bounds = AttemptBounds(options.extra_properties, False, options.property_order)
        while True:
            builder = ValueBuilder(options, bounds, self._style, self._pointers)
            next_bounds = _tighten_bounds(bounds)
            attempt_work = self._get_attempt_work() if next_bounds else get_remaining_work()
            try:
                with limit_attempt(attempt_work):
                    recognizer = builder.build_document(Query(self._root, ()), self._terminators)
                break
            except (StateLimitError, WorkLimitError) as error:
                if next_bounds is None:
                    raise
                bounds, limit_error = next_bounds, error.replace()  # a copy without the traceback
        builder.report.raise_errors()
        if recognizer is None and limit_error:
            raise limit_error
        return (
            recognizer.fragment if recognizer else None,
            self._collect_narrowings(builder),
            builder,
        )

    def _get_attempt_work(self) -> int:
        """Return the work limit of an attempt that has a fallback.

        It is 1/2 to 4/5 of the remaining work, and grows with the length of the source.
        """
        remaining_work, source_length = (
            get_remaining_work(),
            self._translator.settings.source_length,
        )
        return min(
            remaining_work // 2 + _WORK_PER_CHARACTER * source_length, remaining_work * 4 // 5
        )

    def _collect_narrowings(self, builder: ValueBuilder) -> list[Narrowing]:
        options = self._options
        detail = f"whitespace comes at most {options.max_whitespace} in a row"
        narrowings = [Narrowing("whitespace", "", detail, "max_whitespace")]
        if options.max_whitespace and options.whitespace == "printed":
            detail = "whitespace is a space, or a line break with its indentation"
            narrowings.append(Narrowing("whitespace", "", detail, "whitespace"))
        if self._style.is_raw:
            detail = "whitespace around a string or a key would be a part of it"
            narrowings.append(Narrowing("whitespace", "", detail))
        recursion = f"recursion is followed at most {options.depth} times"
        return [
            *narrowings,
            *self._report.narrowings,
            *(
                Narrowing("recursion", pointer, recursion, "max_depth")
                for pointer in self._cycle_pointers
            ),
            *builder.report.narrowings,
        ]
