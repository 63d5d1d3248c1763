"""One trial: compile a random source for a vocabulary of crossing tokens, walk it, and judge."""

import random
from itertools import cycle, islice

from fsmcompile import BoundsError, BudgetError, UnsatisfiableError, UnsupportedError
from fsmcompile.inspection import BYTE_VOCABULARY
from tests.adversarial.sources import GENERATORS, generate_options, generate_phrases
from tests.adversarial.walker import AdversarialWalker, build_crossing_vocabulary

# `step_count` and `is_budgeted` for successive walks.
_WALKS = [(60, False), (0, True), (150, False), (40, True), (20, False), (3, True), (120, True)]
# The walks over single bytes, from whose outputs the crossing tokens are cut.
_SAMPLE_WALKS = [(40, True)] * 3


def run_trial(kind, seed, walk_count):
    """The outputs of `walk_count` walks; none if the compiler refuses the source.

    Raises:
        AssertionError: an output is invalid, a mask is empty or wrong, or a budget is missed.
    """
    rng = random.Random(f"{kind} {seed}")
    source, options = GENERATORS[kind](rng), generate_options(rng)

    def generate_outputs(vocabulary, walks):
        walker = AdversarialWalker(automaton.table(vocabulary), vocabulary, rng)
        outputs = [walker.generate_text(generate_phrases(source, rng), *walk) for walk in walks]
        for output in outputs:
            assert source.is_valid(output.decode()), f"the output is invalid: {output!r}"
        return outputs

    try:
        automaton = source.build_automaton(source.definition, options)
        vocabulary = build_crossing_vocabulary(
            generate_outputs(BYTE_VOCABULARY, _SAMPLE_WALKS), rng
        )
        return generate_outputs(vocabulary, islice(cycle(_WALKS), walk_count))
    except (BoundsError, BudgetError, UnsatisfiableError, UnsupportedError):
        return []
    except Exception as error:
        error.add_note(f"{kind} {seed}: {source.definition!r}\n{options}")
        raise
