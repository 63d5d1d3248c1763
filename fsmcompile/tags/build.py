"""Compile a structural tag to an `Automaton`."""

from dataclasses import replace
from functools import partial

from fsmcompile.automaton import Automaton, build_automaton, make_source
from fsmcompile.composition.assembly import assemble_fragment
from fsmcompile.errors import CompileError, warn_of_misspellings
from fsmcompile.options import Options
from fsmcompile.schema.build.compile import MAX_REPORTED_COSTS
from fsmcompile.schema.parse.document import make_nesting_error, read_document
from fsmcompile.tags.formats import read_format, to_document_pointer
from fsmcompile.tags.leaves import LeafCompiler, locate_errors
from fsmcompile.tags.translate import translate_format
from fsmruntime.garbage_collection import disable_gc
from fsmruntime.metadata import Narrowing
from fsmruntime.vocabulary import Vocabulary

_SPECIAL_TOKEN_NARROWING = Narrowing(
    "marker", "", "only the tag's own special tokens come, and none in a string"
)


@disable_gc()
def structural_tag_automaton(
    tag: object, options: Options | None = None, *, vocabulary: Vocabulary | None = None
) -> Automaton:
    """Compile a structural tag: a dict, JSON text or XGrammar object, current or legacy.

    Formats that name tokens need `vocabulary`. If it is None, a token's name is treated as literal
    text.
    """
    build = partial(_build_tag, tag.model_dump() if hasattr(tag, "model_dump") else tag, vocabulary)
    automaton = build_automaton("structural_tag", build, options, vocabulary)
    warn_of_misspellings(automaton.source.narrowings)
    return automaton


def _build_tag(tag: object, vocabulary: Vocabulary | None, options: Options) -> Automaton:
    text, document = read_document(tag)
    leaves = LeafCompiler(options, vocabulary)

    try:
        with locate_errors("/format"):
            expression = translate_format(read_format(document), leaves)
            fragment, overlaps = assemble_fragment(expression, options)
    except RecursionError:
        raise make_nesting_error("") from None
    except CompileError as error:
        raise error.map_pointers(partial(to_document_pointer, document)) from None

    narrowings = [
        replace(narrowing, pointer=to_document_pointer(document, narrowing.pointer))
        for narrowing in (_SPECIAL_TOKEN_NARROWING, *leaves.narrowings, *overlaps)
    ]
    largest_costs = sorted(leaves.costs.items(), key=lambda cost: -cost[1])[:MAX_REPORTED_COSTS]
    costs = [
        (to_document_pointer(document, pointer), state_count)
        for pointer, state_count in largest_costs
    ]
    source = make_source("structural_tag", text, options, narrowings, costs)
    source = replace(source, special_tokens=leaves.resolver.used_special_tokens)
    return Automaton(fragment, source, expression, frozenset(leaves.literals))
