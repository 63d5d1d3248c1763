"""Builds the recognizer of a JSON value and its leading whitespace from those of each type."""

from collections.abc import Callable, Collection, Mapping, Sequence

from fsmcompile.automata.words import Word
from fsmcompile.errors import BudgetError
from fsmcompile.fragments.fragment import (
    Fragment,
    count_copies,
    count_total_states,
    find_procedures,
)
from fsmcompile.fragments.outlining import outline_procedures
from fsmcompile.options import Options
from fsmcompile.schema.build.alternatives import build_bracketed_value, build_markup_value
from fsmcompile.schema.build.arrays.builder import build_array_recognizer
from fsmcompile.schema.build.containers import ContainerCache
from fsmcompile.schema.build.context import AttemptBounds, BuildContext
from fsmcompile.schema.build.numbers import build_number_recognizer
from fsmcompile.schema.build.objects.builder import build_object_recognizer
from fsmcompile.schema.build.punctuation.styles import Style
from fsmcompile.schema.build.queries import (
    Query,
    Recognizer,
    TypedQuery,
    ValueAlternatives,
    compute_outcome,
)
from fsmcompile.schema.logic.constraint import (
    ANYTHING,
    ARRAY,
    IS_FALSE,
    IS_NULL,
    IS_TRUE,
    NUMBER,
    OBJECT,
    STRING,
    TYPES,
    Constraint,
)
from fsmcompile.schema.logic.formula import FALSE, TRUE, Formula, make_conjunction
from fsmcompile.schema.logic.literals import MaxSize, can_exceed_size
from fsmcompile.work import cache_with_work

# the JSON pointers of the subschemas with each constraint
Pointers = Mapping[Constraint, Sequence[str]]

_KEYWORDS = {IS_NULL: "null", IS_FALSE: "false", IS_TRUE: "true"}
_CONTAINER_BUILDERS: dict[
    int, Callable[[BuildContext, tuple[TypedQuery, ...]], Recognizer | None]
] = {
    ARRAY: build_array_recognizer,
    OBJECT: build_object_recognizer,
}
_FREE_FORM_QUERIES = (Query(ANYTHING, ()),)
_UNCONSTRAINED_QUERIES = (TypedQuery(0, TRUE, ()),)


class ValueBuilder(BuildContext):
    """One attempt to build a schema's fragments, under fixed bounds.

    Attributes:
        costs: after `build_document`, the pointer and state count of each subschema, largest first.
    """

    def __init__(
        self,
        options: Options,
        bounds: AttemptBounds,
        style: Style,
        pointers: Pointers | None,
    ) -> None:
        """Start an attempt. `pointers` is None for a free-form value, which has no schema."""
        super().__init__(options, bounds, style)
        self.costs: list[tuple[str, int]] = []
        self._origins: dict[Fragment, str] = {}
        self._pointers = pointers
        is_free_form = (
            pointers is None
        )  # The first level of a free-form value is not a recursive call.
        self._containers = ContainerCache(options.depth - is_free_form, is_free_form)

    def _compute_costs(self, root: Fragment) -> list[tuple[str, int]]:
        """Return the state count of each subschema's copies, including its nested subschemas."""
        costs: dict[str, int] = {}
        for body in (root, *(procedure.body for procedure in find_procedures(root))):
            for fragment, copies in count_copies(body).items():
                if (pointer := self._origins.get(fragment)) is not None:
                    costs[pointer] = max(costs.get(pointer, 0), copies * fragment.size)
        return sorted(costs.items(), key=lambda cost: -cost[1])

    def build_document(self, query: Query, terminators: tuple[Word, ...] = ()) -> Recognizer | None:
        """Return the recognizer of the top-level value, with all of its procedures complete.

        With `terminators`, the value is an object in a markup style that ends with one of them.
        """

        def build_root() -> Recognizer | None:
            if not terminators:
                return self._build_value((query,), is_root=True)
            typed_queries = self._project_queries((query,), OBJECT)
            return (
                build_object_recognizer(self, typed_queries, terminators) if typed_queries else None
            )

        recognizer = self._containers.build_to_fixed_point(build_root)
        if recognizer is None:
            return None
        self.costs = self._compute_costs(recognizer.fragment)
        fragment = outline_procedures(recognizer.fragment, self.options.depth)
        if (size := count_total_states(fragment)) > self.options.max_states:
            raise self._make_size_error(size)
        return recognizer._replace(fragment=fragment)

    def get_recognizer(self, queries: tuple[Query, ...]) -> Recognizer | None:
        if queries == _FREE_FORM_QUERIES:
            self._record_free_form_narrowings()
        key = queries, self.style, self.is_memoryless
        return self._containers.get_or_build_value(key, lambda: self._build_value(queries))

    def _record_free_form_narrowings(self) -> None:
        if (key_pattern := self.style.additional_key_pattern) is None:
            self.record_narrowing("style", "in this style, a free-form value is a string")
        else:
            if key_pattern and self.style.nests:
                self.record_narrowing(
                    "style", f"in this style, an undeclared key matches {key_pattern}"
                )
            detail = f"free-form values nest at most {self.options.depth} deep"
            self.record_narrowing("depth", detail, "max_depth")

    def _build_value(self, queries: tuple[Query, ...], is_root: bool = False) -> Recognizer | None:
        pointers_by_constraint = self._pointers or {}
        candidates = (
            pointers_by_constraint.get(query.required)
            for query in queries
            if query.required is not ANYTHING
        )
        pointers = next(filter(None, candidates), None)
        if queries == _FREE_FORM_QUERIES and not is_root and self._pointers is not None:
            return _build_free_form_recognizers(self.options, self.style)[None]
        with self.enter_subschema(pointers or self.pointer_stack[-1], self.style):
            recognizer = self._build_alternatives(queries, is_root)
            if recognizer and pointers:
                self._origins[recognizer.fragment] = pointers[0]
        return recognizer

    def _make_size_error(self, size: int) -> BudgetError:
        largest = [cost for cost in self.costs if cost[0] != self.pointer][:3]
        listing = ", ".join(f"#{pointer} ({states:,})" for pointer, states in largest)
        costliest = f", most of them for {listing}" if largest else ""
        return self.make_state_limit_error(
            f"needs {size:,} states{costliest}", "set max_items or max_length, simplify it"
        )

    def _build_alternatives(self, queries: tuple[Query, ...], is_root: bool) -> Recognizer | None:
        self.charge_steps(2 + len(queries))
        if not self.style.is_markup:
            return build_bracketed_value(self, self._collect_alternatives(queries, TYPES), is_root)
        by_label: dict[str, list[int]] = {}
        is_any_text = (
            len(queries) == 1 and self._project_queries(queries, STRING) == _UNCONSTRAINED_QUERIES
        )
        for json_type, label in enumerate(self.style.labels):
            # If every string is valid, it subsumes the text of other types with the same label.
            is_nested = (
                json_type in _CONTAINER_BUILDERS
                and self.style.nests
                and queries != _FREE_FORM_QUERIES
            )
            if (
                json_type == STRING
                or is_nested
                or not is_any_text
                or label != self.style.labels[STRING]
            ):
                by_label.setdefault(label, []).append(json_type)
        return build_markup_value(
            self,
            {label: self._collect_alternatives(queries, by_label[label]) for label in by_label},
        )

    def _collect_alternatives(
        self, queries: tuple[Query, ...], json_types: Collection[int]
    ) -> ValueAlternatives:
        typed_queries = {
            json_type: self._project_queries(queries, json_type) if json_type in json_types else ()
            for json_type in TYPES
        }
        keywords = {
            keyword: compute_outcome(typed_queries[json_type], bool)
            for json_type, keyword in _KEYWORDS.items()
        }
        number = (
            build_number_recognizer(self, typed_queries[NUMBER]) if typed_queries[NUMBER] else None
        )
        containers = {}
        for json_type in _CONTAINER_BUILDERS:
            if queries == _FREE_FORM_QUERIES and self._pointers is not None:
                self._record_free_form_narrowings()
                containers[json_type] = _build_free_form_recognizers(self.options, self.style)[
                    json_type
                ]
            elif typed_queries[json_type] and (self._pointers is not None or self.options.depth):
                containers[json_type] = self.get_container_recognizer(
                    json_type, typed_queries[json_type]
                )
        return ValueAlternatives(
            {keyword: outcome for keyword, outcome in keywords.items() if outcome},
            number,
            typed_queries[STRING],
            {json_type: recognizer for json_type, recognizer in containers.items() if recognizer},
        )

    def get_container_recognizer(
        self, json_type: int, typed_queries: tuple[TypedQuery, ...]
    ) -> Recognizer | None:
        """Return the recognizer for the text after the opening bracket of an array or object."""
        pointers, style = self.pointer_stack[-1], self.style.get_nested_style(json_type)

        def build_container() -> Recognizer | None:
            with self.enter_subschema(pointers, style):
                recognizer = _CONTAINER_BUILDERS[json_type](self, typed_queries)
            if recognizer:
                self._origins[recognizer.fragment] = pointers[0]
                recognizer.fragment.is_callable = not self.is_memoryless
            return recognizer

        if self.is_memoryless:
            return build_container()
        return self._containers.get_or_build_container(
            (json_type, typed_queries, style), build_container
        )

    def _project_queries(
        self, queries: tuple[Query, ...], json_type: int
    ) -> tuple[TypedQuery, ...]:
        """Project `queries` onto `json_type`, adding the options' size limits.

        Queries that no value of that type can satisfy are omitted.
        """
        typed_queries = []
        for query_index, (constraint, observed) in enumerate(queries):
            required = constraint.decided_formulas[json_type]
            if required is FALSE:
                continue
            if json_type == STRING:
                required = make_conjunction(
                    [
                        required,
                        self._make_size_limit(required, "max_length", "strings", "characters"),
                    ]
                )
            elif json_type == ARRAY and constraint is not ANYTHING:
                required = make_conjunction(
                    [required, self._make_size_limit(required, "max_items", "arrays", "items")]
                )
            typed_queries.append(
                TypedQuery(
                    query_index,
                    required,
                    tuple([other.decided_formulas[json_type] for other in observed]),
                )
            )
        return tuple(typed_queries)

    def _make_size_limit(
        self, required: Formula, option: str, type_name: str, units: str
    ) -> Formula:
        limit = getattr(self.options, option)
        if limit is None or not can_exceed_size(required, limit):
            return TRUE
        self.record_narrowing("size", f"{type_name} have at most {limit:,} {units}", option)
        return MaxSize(limit)


@cache_with_work(maxsize=32)
def _build_free_form_recognizers(
    options: Options, style: Style
) -> dict[int | None, Recognizer | None]:
    """Return the recognizers of an unconstrained value (key None), array and object.

    They do not depend on the schema, so all schemas share them.
    """
    builder = ValueBuilder(options, AttemptBounds(True, False, "any"), style, None)
    builder.build_document(*_FREE_FORM_QUERIES)
    recognizers: dict[int | None, Recognizer | None] = {
        None: builder.get_recognizer(_FREE_FORM_QUERIES)
    }
    for json_type in () if style.is_markup else _CONTAINER_BUILDERS:
        recognizers[json_type] = (
            builder.get_container_recognizer(json_type, _UNCONSTRAINED_QUERIES)
            if options.depth
            else None
        )
    return recognizers
