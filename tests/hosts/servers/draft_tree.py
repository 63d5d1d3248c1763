"""Checks SGLang's traversal of a draft tree, outside the server, which would need a GPU.

This script must be run in SGLang's environment.
"""

import torch
from sglang.srt.managers.req_types import FINISH_MATCHED_TOKEN
from sglang.srt.sampling.grammar_mask import traverse_tree
from sglang.srt.sampling.sampling_params import SamplingParams

from fsmcompile import compile_regex
from fsmruntime import Vocabulary
from fsmruntime.serving import RequestConstraint, ServedTable
from fsmserve.reasoning import ReasoningMarkers, compile_reasoning
from fsmserve.sglang.grammar import TableGrammar

THOUGHT, END, ONE, TWO, STOP = range(5)
vocabulary = Vocabulary([b"a", b"</think>", b"1", b"2", None], [STOP])
answer, reasoning = (
    ServedTable.from_artifact(table, table.to_bytes())
    for table in (
        compile_regex("12|2", vocabulary),
        compile_reasoning(ReasoningMarkers((), (END,)).source.text, vocabulary),
    )
)


class StubRequest:
    sampling_params = SamplingParams(temperature=0)
    finished_reason = FINISH_MATCHED_TOKEN(STOP)


# The root has the children END and THOUGHT, and END has the child ONE.
children, siblings = torch.tensor([1, 3, -1, -1]), torch.tensor([-1, 2, -1, -1])
for preferred_token, finish_reason in (END, "stop"), (THOUGHT, "length"):
    request = StubRequest()
    grammar = TableGrammar(RequestConstraint(answer, 9, reasoning, 2), request)
    for _ in range(2):
        # The first four rows are those of another request.
        mask, logits = grammar.allocate_vocab_mask(5, 8, "cpu"), torch.zeros(8, 5)
        drafts = torch.tensor([0, END, THOUGHT, ONE])
        traverse_tree(children, siblings, drafts, grammar, mask[4:], 5)
        logits[6, preferred_token] = 1  # after THOUGHT, where the limit closes the reasoning
        grammar.apply_vocab_mask(logits, mask)
        allowed = [row.isfinite().nonzero().flatten().tolist() for row in logits[4:]]
        assert allowed == [[THOUGHT, END, ONE, TWO], [ONE, TWO], [END], [TWO]], allowed
    for token in THOUGHT, END, TWO, STOP:
        grammar.accept_token(token)
    grammar.finished = True
    assert request.finished_reason.to_json()["type"] == finish_reason
