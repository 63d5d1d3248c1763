"""The delimiters of one array or object, in any style."""

from fsmcompile.automata.words import Word, convert_to_word
from fsmcompile.options import Options
from fsmcompile.schema.build.punctuation.brackets import BracketBuilder
from fsmcompile.schema.build.punctuation.markup import MarkupBuilder
from fsmcompile.schema.build.punctuation.styles import Style
from fsmcompile.schema.logic.constraint import OBJECT


class Punctuation:
    """Adds the opening, separators and terminators of one container to a fragment builder.

    Attributes:
        delimits_first_item: whether a separator also precedes the first item.
    """

    def __init__(
        self, options: Options, style: Style, json_type: int, terminators: tuple[Word, ...] = ()
    ):
        """`terminators` end the arguments of a markup style, which have no brackets."""
        self.builder: BracketBuilder | MarkupBuilder
        if style.is_markup:
            self.builder = MarkupBuilder(options, is_spaced=json_type == OBJECT)
        else:
            self.builder = BracketBuilder(options)
        self.delimits_first_item = bool(style.item_open)
        self._bracket = "" if terminators else style.get_opening_bracket(json_type)
        self._terminators = terminators or (
            convert_to_word(style.value_close or ("}" if json_type == OBJECT else "]")),
        )
        self._separator = convert_to_word(style.comma or style.item_open)

    def add_opening_state(self, search_hint: int = 0, is_spaced: bool = True) -> int:
        """Add the whitespace state after the opening bracket. Only markup uses `is_spaced`."""
        if isinstance(self.builder, MarkupBuilder):
            return self.builder.add_whitespace_state(search_hint, self._bracket, is_spaced)
        return self.builder.add_whitespace_state(search_hint)

    def add_separator(self, state: int, target: int) -> None:
        self.builder.add_delimiter(state, self._separator, target)

    def add_terminators(self, state: int, target: int) -> None:
        for terminator in self._terminators:
            self.builder.add_delimiter(state, terminator, target)
