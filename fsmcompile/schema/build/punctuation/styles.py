"""The syntaxes in which model families write a tool's arguments, as data.

A *bracketed* style is JSON with different quotes. In a *markup* style each value ends with a
closing tag, and an object is a sequence of members without enclosing brackets. Qwen's style is an
example:

    <parameter=city>Paris</parameter><parameter=days>[1, 2]</parameter>
"""

from typing import Final, NamedTuple

from fsmcompile.schema.logic.constraint import ARRAY, OBJECT, TYPES

_IDENTIFIER = "[a-zA-Z_][a-zA-Z0-9_]*"
_TYPE_NAMES = "null", "boolean", "boolean", "number", "string", "array", "object"
_ENTITIES = {"&": "&amp;", '"': "&quot;", "<": "&lt;", ">": "&gt;"}


class TextSyntax(NamedTuple):
    """The syntax of a key or a string after its opening delimiter.

    Attributes:
        is_raw: whether the text has no escapes. Otherwise it is the body of a JSON string.
        excludes: substrings that the text must not contain.
        padding: a character that may occur once at each end, and is not part of the value.
        pattern: a regex that the text must match, or "" for none.
    """

    terminator: str
    is_raw: bool
    excludes: tuple[str, ...]
    padding: str = ""
    pattern: str = ""


class Style(NamedTuple):
    """The delimiters of one syntax. The defaults describe JSON.

    Attributes:
        colon: follows a key, after optional whitespace.
        comma: separates members, and also items unless `item_open` is set.
        additional_key_pattern: a regex for undeclared keys; "" allows any, and None allows none.
        entities: the characters that are escaped as XML entities in a key.
        forbidden_key_starts: the characters that cannot begin a key.
        brackets: the opening delimiters of an array and of an object.
        labels: the text before a value, for each of `TYPES`.
        value_close: the terminator of each value in a markup style.
        nests: whether nested arrays and objects use this style instead of JSON.
        repeats_name: whether `value_close` is followed by the value's name and `key_close`.
        name: that name if the current values are array items, and otherwise "".
        excludes: substrings that no key or string may contain.
    """

    key_open: str = '"'
    key_close: str = '"'
    colon: str = ":"
    comma: str = ","
    additional_key_pattern: str | None = ""
    entities: str = ""
    forbidden_key_starts: str = ""
    quote: str = '"'
    padding: str = ""
    brackets: tuple[str, str] = ("[", "{")
    labels: tuple[str, ...] = ("",) * len(TYPES)
    item_open: str = ""
    value_close: str = ""
    nests: bool = True
    repeats_name: bool = False
    name: str = ""
    excludes: tuple[str, ...] = ()

    @property
    def is_markup(self) -> bool:
        return bool(self.value_close)

    @property
    def literals(self) -> tuple[str, ...]:
        """The fixed strings that may contain a special token."""
        keys = self.key_open, self.key_close, self.colon
        return *keys, self.quote, *self.labels, self.item_open, self.value_close

    @property
    def is_raw(self) -> bool:
        """Whether keys and strings have no escapes."""
        return (self.value_close or self.quote) != JSON.quote

    @property
    def string_syntax(self) -> TextSyntax:
        return TextSyntax(self.value_close or self.quote, self.is_raw, self.excludes, self.padding)

    @property
    def key_syntax(self) -> TextSyntax:
        return TextSyntax(
            self.key_close, self.is_raw, self.excludes, pattern=self.additional_key_pattern or ""
        )

    def format_raw_key(self, key: str) -> str | None:
        """Return `key` and its terminator in a raw style, or None if it is not representable."""
        key = key.translate({ord(character): _ENTITIES[character] for character in self.entities})
        is_representable = (
            self.key_close not in key and key.lstrip(self.forbidden_key_starts) == key
        )
        return key + self.key_close if is_representable else None

    def get_opening_bracket(self, json_type: int) -> str:
        return self.brackets[json_type == OBJECT]

    def get_nested_style(self, json_type: int) -> "Style":
        """Return the style inside an array or object that is a value in this style."""
        if not self.nests:
            return JSON._replace(excludes=(*self.excludes, self.value_close))
        return (
            self._replace(name=_ITEM if json_type == ARRAY else "") if self.repeats_name else self
        )


JSON: Final = Style()

_MARKUP = Style(colon="", comma="", additional_key_pattern=_IDENTIFIER, nests=False)
_NAMESPACE, _ITEM = "]<]minimax[>[", "item"


def _make_deepseek_style(tag: str) -> Style:
    labels = tuple(f' string="{str(name == "string").lower()}">' for name in _TYPE_NAMES)
    return _MARKUP._replace(key_open=f'<{tag} name="', labels=labels, value_close=f"</{tag}>")


STYLES: Final = {
    "json": JSON,
    "gemma": Style(
        key_open="",
        key_close=":",
        colon="",
        additional_key_pattern=_IDENTIFIER,
        forbidden_key_starts=" \t\r\n}",
        quote='<|"|>',
    ),
    "qwen_xml": _MARKUP._replace(
        key_open="<parameter=", key_close=">", padding="\n", value_close="</parameter>"
    ),
    "minimax_xml": _MARKUP._replace(
        key_open='<parameter name="', key_close='">', padding="\n", value_close="</parameter>"
    ),
    "glm_xml": _MARKUP._replace(
        key_open="<arg_key>",
        key_close="</arg_key>",
        colon="<arg_value>",
        value_close="</arg_value>",
    ),
    "deepseek_xml": _make_deepseek_style("\uff5cDSML\uff5cparameter"),
    "deepseek_v4_1_xml": _make_deepseek_style("\uff5cDSML\uff5c parameter"),
    "kimi_k3_xml": _MARKUP._replace(
        key_open='<|open|>argument key="',
        entities='&"',
        labels=tuple(f' type="{name}"<|sep|>' for name in _TYPE_NAMES),
        value_close="<|close|>argument<|sep|>",
    ),
    "cohere_xml": _MARKUP._replace(
        key_open='<cofl:value name="',
        additional_key_pattern=r'[^\x00"&<>\\]+',
        entities='&"<>',
        brackets=("", ""),
        labels=tuple(f' type="{name}">' for name in (*["json"] * 4, "raw", "list", "dict")),
        item_open="<cofl:value",
        value_close="</cofl:value>",
        nests=True,
    ),
    "minimax_m3_xml": _MARKUP._replace(
        key_open=f"{_NAMESPACE}<",
        key_close=">",
        additional_key_pattern=None,
        forbidden_key_starts="/",
        brackets=(f"{_NAMESPACE}<", f"{_NAMESPACE}<"),
        item_open=f"{_NAMESPACE}<{_ITEM}>",
        value_close=f"{_NAMESPACE}</",
        nests=True,
        repeats_name=True,
        excludes=(_NAMESPACE,),
    ),
}
