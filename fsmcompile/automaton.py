"""`Automaton`: a source compiled to a byte automaton, independent of any vocabulary."""

from collections.abc import Callable, Container, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields, replace
from typing import Self

from fsmcompile.automata.words import Word, convert_to_word
from fsmcompile.composition.assembly import assemble_fragment
from fsmcompile.composition.expression import EmbeddedFragment, Expression
from fsmcompile.depth_search import add_fitting_depth
from fsmcompile.errors import BoundsError, BudgetError
from fsmcompile.fragments.fragment import (
    Fragment,
    FragmentBuilder,
    count_total_states,
    has_token_id_edges,
)
from fsmcompile.fragments.link import LinkedAutomaton, link_fragment
from fsmcompile.options import Options
from fsmcompile.regex.tokens import TokenResolver
from fsmcompile.tokens.lift import lift_automaton
from fsmcompile.tokens.markers import accept_before_stop_token
from fsmcompile.work import WorkMeter, charge_work, get_meter, use_meter
from fsmruntime.garbage_collection import disable_gc
from fsmruntime.jit.parallel import compile_in_background
from fsmruntime.metadata import Metadata, Narrowing, Source
from fsmruntime.table import Table
from fsmruntime.vocabulary import Vocabulary

# The work units to link, lift and pack one state, which occupies a few hundred bytes.
_STATE_WORK = 1000

# A vocabulary that needs no tokenizer: token `b` is the byte `b`, and token 256 is the stop token.
BYTE_VOCABULARY = Vocabulary([*(bytes([byte]) for byte in range(256)), None], [256], name="bytes")


@dataclass(frozen=True)
class Automaton:
    """A byte automaton and the source from which it was compiled.

    Attributes:
        fragment: the root fragment. It accepts in its accepting states, and on exit through port 0.
        source: the source text, options and narrowings, which the table's metadata records.
        expression: the same language as an operand for composition.
        markers: the literal strings in which a special token may match in place of its text.
        work: the work units charged so far. `table` continues from this count, under the same
            limit.
        rebuild: a function that compiles the same source with other options.
    """

    fragment: Fragment
    source: Source
    expression: Expression
    markers: frozenset[str] = frozenset()
    work: int = field(default=0, compare=False)
    rebuild: "Callable[[Options], Automaton] | None" = field(default=None, compare=False)

    @property
    def state_count(self) -> int:
        return count_total_states(self.fragment)

    def has_token_id_edges(self) -> bool:
        """Return whether any edge matches a token by its id rather than by its bytes."""
        return has_token_id_edges(self.link_fragments().edges)

    def link_fragments(self) -> LinkedAutomaton:
        """Link the fragments into one flat automaton."""
        charge_work(_STATE_WORK * self.state_count)
        builder = FragmentBuilder()
        start = builder.enter_fragment(self.fragment, [builder.add_state(accepting=True)])
        return link_fragment(builder.build_fragment(start))

    @disable_gc()
    def table(self, vocabulary: Vocabulary) -> Table:
        """Compile the token table for `vocabulary`."""
        if not isinstance(vocabulary, Vocabulary):
            raise TypeError(
                f"expected a Vocabulary, not {type(vocabulary).__name__}; "
                "make one with Vocabulary.from_tokenizer"
            )
        if get_meter() is not None:
            return self._build_table(vocabulary)
        meter = WorkMeter(self.source.kind, self.source.options["max_states"], self.work)
        try:
            with use_meter(meter):
                return self._build_table(vocabulary)
        except BudgetError as error:
            limit_error = error.replace()  # Drop the traceback, whose frames retain large arrays.
        options = Options(**self.source.options)
        if self.rebuild is None or all(
            narrowing.kind != "recursion" for narrowing in self.source.narrowings
        ):
            raise limit_error
        meter.depth_hint = options.depth // 2
        raise _add_depth_remedy(limit_error, meter, options, self.rebuild, vocabulary)

    def _build_table(self, vocabulary: Vocabulary) -> Table:
        metadata = Metadata(self.source, vocabulary.fingerprint, vocabulary.name)
        metadata.check_vocabulary(vocabulary)
        joined_markers = "\0".join(self.markers)
        marker_tokens = {
            text: token
            for text, token in vocabulary.special_tokens.items()
            if text and text in joined_markers
        }
        stop_tokens = {
            text: token for text, token in marker_tokens.items() if token in vocabulary.stop_tokens
        }
        specialized = self._specialize_for_vocabulary(vocabulary, marker_tokens, stop_tokens)
        with _compile_table_kernels_in_background():
            linked = specialized.link_fragments()
        for text, token in (stop_tokens | self.source.special_tokens).items():
            is_unmatchable = token in vocabulary.stop_tokens and not accept_before_stop_token(
                linked, token
            )
            if is_unmatchable and text in self.source.special_tokens:
                raise BoundsError(
                    f"{text!r} is a stop token, so it cannot occur inside the output",
                    remedy="remove it, because a stop token follows every output",
                )
        arrays, narrowings = lift_automaton(
            linked, vocabulary, frozenset(marker_tokens.keys() - stop_tokens.keys())
        )
        source = replace(
            self.source,
            narrowings=(*specialized.source.narrowings, *narrowings),
            special_tokens=self.source.special_tokens | marker_tokens,
        )
        return Table(arrays, linked.start, replace(metadata, source=source))

    def _specialize_for_vocabulary(
        self, vocabulary: Vocabulary, marker_tokens: Container[str], stop_tokens: dict[str, int]
    ) -> Self:
        """Return `self`, reassembled if it depends on the stop tokens or on a named token's text.

        `marker_tokens` contains the texts of the special tokens that occur in `markers`.
        `stop_tokens` maps those that are stop tokens to their ids.
        """
        matches_token_ids = has_token_id_edges(self.fragment.edges)
        if isinstance(self.expression, EmbeddedFragment) or not (stop_tokens or matches_token_ids):
            return self
        resolver = TokenResolver(vocabulary)

        def get_token_text(token: int) -> Word:
            text = resolver.get_text(token)
            is_text = not resolver.is_special(token) or (
                text in marker_tokens and text not in stop_tokens
            )
            return convert_to_word(text) if is_text else ()

        stop_words = {
            convert_to_word(text): resolver.resolve_word(token)
            for text, token in stop_tokens.items()
        }
        fragment, new_narrowings = assemble_fragment(
            self.expression, Options(**self.source.options), stop_words, get_token_text
        )
        narrowings = tuple(dict.fromkeys([*self.source.narrowings, *new_narrowings]))
        return replace(self, fragment=fragment, source=replace(self.source, narrowings=narrowings))


def build_automaton(
    kind: str,
    build: Callable[[Options], Automaton],
    options: Options | None,
    vocabulary: Vocabulary | None = None,
) -> Automaton:
    """Return `build(options)`, charged to the active work meter, or to a new one if none is active.

    `kind` is the `Source.kind`. If a `BudgetError` suggests a `max_depth`, the table for
    `vocabulary` also compiles at that depth.
    """
    options = options or Options()
    if get_meter() is not None:
        return build(options)
    meter = WorkMeter(kind, options.max_states)
    try:
        with use_meter(meter):
            return replace(build(options), work=meter.used, rebuild=build)
    except BudgetError as error:
        limit_error = error.replace()  # Drop the traceback, whose frames retain large arrays.
    raise _add_depth_remedy(limit_error, meter, options, build, vocabulary)


def _add_depth_remedy(
    error: BudgetError,
    meter: WorkMeter,
    options: Options,
    build: Callable[[Options], Automaton],
    vocabulary: Vocabulary | None,
) -> BudgetError:
    """Return `error` with a `max_depth` at which `build` and the table for `vocabulary` succeed."""

    def compile_with_options(probe_options: Options) -> object:
        automaton = build(probe_options)
        return automaton if vocabulary is None else automaton.table(vocabulary)

    return add_fitting_depth(error, meter, options, compile_with_options)


@disable_gc()
def compile_to_table(make_automaton: Callable[[], Automaton], vocabulary: Vocabulary) -> Table:
    """Return `make_automaton().table(vocabulary)`.

    If numba's cache is empty, subprocesses compile the table kernels while `make_automaton` runs,
    which halves the total time.
    """
    with _compile_table_kernels_in_background():
        automaton = make_automaton()
    return automaton.table(vocabulary)


def _compile_table_kernels_in_background() -> AbstractContextManager[None]:
    """Compile the lifting and runtime kernels in subprocesses, if numba's cache is empty."""
    return compile_in_background(
        "fsmcompile.warming:warm_up_lifting", "fsmruntime.table:load_kernels"
    )


def make_source(
    kind: str,
    text: str,
    options: Options,
    narrowings: Iterable[Narrowing] = (),
    costs: Iterable[tuple[str, int]] = (),
) -> Source:
    """Return the `Source` record for a table's metadata, with `options` converted to a dict."""
    values = {option.name: getattr(options, option.name) for option in fields(options)}
    values["unenforced"] = list(options.unenforced)
    return Source(kind, text, values, tuple(narrowings), tuple(costs))
