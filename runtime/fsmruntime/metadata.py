"""An artifact's metadata: its source, its narrowings and the identity of its vocabulary."""

import hashlib
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Final, Literal

from fsmruntime.errors import VocabularyError
from fsmruntime.vocabulary import Vocabulary


class Effect(Enum):
    """How a kind of narrowing affects the outputs that a model can generate."""

    NONE = auto()  # only other serializations are excluded, or the user requested it
    READING = auto()  # the source was interpreted in a dialect
    UNCHECKED = auto()  # something that looks like a constraint is not enforced
    MISTAKE = auto()  # as UNCHECKED, and the author almost certainly meant it to be enforced
    REMOTE = auto()  # rarely needed values are excluded
    LOSS = auto()  # outputs are excluded by a bound or a rule that the user can look up
    SURPRISE = auto()  # outputs are excluded, and none of the user's settings indicates it


NarrowingKind = Literal[
    "whitespace", "order", "exponent", "unenforced", "dialect", "ignored", "validator", "misspelt",
    "closed", "format", "subset", "precision", "length", "digits", "magnitude", "depth",
    "recursion", "size", "branches", "surrogate", "unique", "repeats", "sequence", "vocabulary",
    "marker", "style", "ambiguous",
]  # fmt: skip

_KINDS_BY_EFFECT: dict[Effect, tuple[NarrowingKind, ...]] = {
    Effect.NONE: ("whitespace", "order", "exponent", "unenforced"),
    Effect.READING: ("dialect",),
    Effect.UNCHECKED: ("ignored", "validator"),
    Effect.MISTAKE: ("misspelt",),
    Effect.REMOTE: ("closed", "format", "subset", "precision", "length", "marker", "style"),
    Effect.LOSS: (
        *("digits", "magnitude", "depth", "recursion", "size"),
        *("surrogate", "unique", "repeats", "ambiguous"),
    ),
    Effect.SURPRISE: ("sequence", "branches", "vocabulary"),
}
NARROWING_KINDS: Final[dict[str, Effect]] = {
    kind: effect for effect, kinds in _KINDS_BY_EFFECT.items() for kind in kinds
}


@dataclass(frozen=True, slots=True)
class Narrowing:
    """One difference between the outputs that a table allows and those that its source allows.

    Attributes:
        kind: the category. An artifact of a later release may have further kinds.
        pointer: JSON pointer to the subschema, or the name of a grammar's rule.
        detail: a phrase that describes what is excluded.
        option: the `Options` field that relaxes the restriction, if there is one.
    """

    kind: NarrowingKind
    pointer: str
    detail: str
    option: str | None = None

    def __str__(self) -> str:
        location = self.pointer if "#" in self.pointer.partition("/")[0] else f"#{self.pointer}"
        return f"{location}: {self.detail}" + (f" ({self.option})" if self.option else "")


@dataclass(frozen=True)
class Source:
    """The source from which a table was compiled, with the options and results of that run.

    Attributes:
        kind: "json_schema", "regex", "choice", "fsm", "grammar", "structural_tag", "composition" or
            "wrapped".
        text: the source itself.
        options: the compiler's options, by name.
        narrowings: every bound that narrows this source.
        costs: the subschemas with the most states, as (pointer, states), costliest first.
        special_tokens: the tokens that are not text and that the table reads, by name.
    """

    kind: str
    text: str
    options: dict[str, Any]
    narrowings: tuple[Narrowing, ...] = ()
    costs: tuple[tuple[str, int], ...] = ()
    special_tokens: dict[str, int] = field(default_factory=dict)


def compute_source_digest(text: str) -> str:
    """Return the SHA-256 of a source's `text`, by which its artifact is looked up."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


@dataclass(frozen=True)
class Metadata:
    """A table's source, and the vocabulary that it was built for."""

    source: Source
    fingerprint: str
    vocabulary_name: str

    def check_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Raise `VocabularyError` unless `vocabulary` has the tokens that the table was built for.

        The fingerprint covers only text tokens, so the special tokens are compared by name.
        """
        name, hint = vocabulary.name or "this vocabulary", "build it again with this tokenizer"
        if vocabulary.fingerprint != self.fingerprint:
            raise VocabularyError(
                f"the artifact was built for {self.vocabulary_name or 'a vocabulary'}, "
                f"whose tokens differ from those of {name}; {hint}"
            )
        for token_name, token in self.source.special_tokens.items():
            if vocabulary.special_tokens.get(token_name) != token:
                raise VocabularyError(
                    f"the table reads token {token} as {token_name!r}, which it is not in {name}; "
                    f"{hint}"
                )
