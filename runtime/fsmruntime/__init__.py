"""Load token tables and look up masks. Needs no tokenizer, no compiler and no torch."""

from fsmruntime.core.budget import TokenBudgetError
from fsmruntime.core.layout import DEAD, FINISHED
from fsmruntime.decoding.drafts import Drafter
from fsmruntime.decoding.lookahead import check_draft, forced_text, forced_tokens
from fsmruntime.decoding.matcher import Matcher
from fsmruntime.decoding.token_filter import TokenFilter
from fsmruntime.errors import ArtifactError, FsmError, StorageError, VocabularyError
from fsmruntime.manifest import ArtifactFolder
from fsmruntime.metadata import Narrowing
from fsmruntime.table import Table, load
from fsmruntime.vocabulary import Vocabulary

__all__ = [
    "DEAD",
    "FINISHED",
    "ArtifactError",
    "ArtifactFolder",
    "Drafter",
    "FsmError",
    "Matcher",
    "Narrowing",
    "StorageError",
    "Table",
    "TokenBudgetError",
    "TokenFilter",
    "Vocabulary",
    "VocabularyError",
    "check_draft",
    "forced_text",
    "forced_tokens",
    "load",
]
