"""The formats of a structural tag, as XGrammar 0.2.9 defines them, and their parser."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from fsmcompile.errors import CompileError

NonEmptyString = Annotated[str, Meta(min_length=1)]
Count = Annotated[int, Meta(ge=0)]
Token = Count | NonEmptyString
Schema = bool | dict[str, Any]


class _Format(Struct, tag_field="type", forbid_unknown_fields=True):
    pass


class ConstString(_Format, tag="const_string"):
    value: str


class JsonSchema(_Format, tag="json_schema"):
    json_schema: Schema
    style: str = "json"
    any_order: bool = False
    max_whitespace_cnt: Count | None = None
    excludes: tuple[NonEmptyString, ...] = ()


class QwenXmlParameter(JsonSchema, tag="qwen_xml_parameter"):
    style: str = "qwen_xml"


class AnyText(_Format, tag="any_text"):
    excludes: tuple[NonEmptyString, ...] = ()
    max_tokens: Count | None = None
    max_chars: Count | None = None


class SingleToken(_Format, tag="token"):
    token: Token


class ExcludeToken(_Format, tag="exclude_token"):
    exclude_tokens: tuple[Token, ...] = ()


class AnyTokens(_Format, tag="any_tokens"):
    exclude_tokens: tuple[Token, ...] = ()
    max_tokens: Count | None = None


class GrammarFormat(_Format, tag="grammar"):
    grammar: str
    syntax: Literal["ebnf", "lark"] = "ebnf"


class RegexFormat(_Format, tag="regex"):
    pattern: str


class SequenceFormat(_Format, tag="sequence"):
    elements: list["Format"]


class OrFormat(_Format, tag="or"):
    elements: list["Format"]


class Tag(_Format, tag="tag"):
    begin: str | SingleToken
    content: "Format"
    end: str | Annotated[tuple[str, ...], Meta(min_length=1)] | SingleToken


class TriggeredTags(_Format, tag="triggered_tags"):
    triggers: list[NonEmptyString]
    tags: list[Tag]
    at_least_one: bool = False
    stop_after_first: bool = False
    excludes: tuple[NonEmptyString, ...] = ()


class TokenTriggeredTags(_Format, tag="token_triggered_tags"):
    trigger_tokens: list[Token]
    tags: list[Tag]
    at_least_one: bool = False
    stop_after_first: bool = False
    exclude_tokens: tuple[Token, ...] = ()


class TagsWithSeparator(_Format, tag="tags_with_separator"):
    tags: list[Tag]
    separator: str
    at_least_one: bool = False
    stop_after_first: bool = False


class OptionalFormat(_Format, tag="optional"):
    content: "Format"


class PlusFormat(_Format, tag="plus"):
    content: "Format"


class StarFormat(_Format, tag="star"):
    content: "Format"


class RepeatFormat(_Format, tag="repeat"):
    min: Count
    max: Annotated[int, Meta(ge=-1)]
    content: "Format"


class Dispatch(_Format, tag="dispatch"):
    rules: list[tuple[NonEmptyString, "Format"]]
    loop: bool = True
    excludes: tuple[NonEmptyString, ...] = ()


class TokenDispatch(_Format, tag="token_dispatch"):
    rules: list[tuple[Token, "Format"]]
    loop: bool = True
    exclude_tokens: tuple[Token, ...] = ()


Format = (
    ConstString | JsonSchema | QwenXmlParameter | AnyText | GrammarFormat | RegexFormat
    | SingleToken | ExcludeToken | AnyTokens
    | SequenceFormat | OrFormat | Tag | OptionalFormat | PlusFormat | StarFormat | RepeatFormat
    | TriggeredTags | TokenTriggeredTags | TagsWithSeparator | Dispatch | TokenDispatch
)  # fmt: skip


class _StructuralTag(_Format, tag="structural_tag"):
    format: Format


class _LegacyStructure(Struct, forbid_unknown_fields=True):
    begin: str
    end: str
    schema: Schema | None = None


class _LegacyStructuralTag(_Format, tag="structural_tag"):
    structures: list[_LegacyStructure]
    triggers: list[NonEmptyString]
    at_least_one: bool = False
    stop_after_first: bool = False


def read_format(document: object) -> Format:
    """Return the root format of the current or legacy tag `document`.

    The root's pointer is "/format" in both cases; see `to_document_pointer`.
    """
    try:
        if not _is_legacy_tag(document):
            return msgspec.convert(document, _StructuralTag).format
        legacy_tag = msgspec.convert(document, _LegacyStructuralTag)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).partition(" - at `$")
        pointer = "".join(f"/{step}" for step in re.findall(r"\w+", path))
        raise CompileError(f"this is not a structural tag: {cause}", pointer=pointer) from None
    tags = [
        Tag(
            structure.begin,
            JsonSchema(True if structure.schema is None else structure.schema),
            structure.end,
        )
        for structure in legacy_tag.structures
    ]
    return TriggeredTags(
        legacy_tag.triggers, tags, legacy_tag.at_least_one, legacy_tag.stop_after_first
    )


def to_document_pointer(document: object, pointer: str) -> str:
    """Convert a `pointer` into the result of `read_format` to a pointer into `document`."""
    if not _is_legacy_tag(document):
        return pointer
    pointer = re.sub(r"^(/format/tags/\d+)/content(/json_schema)?", r"\1/schema", pointer)
    return re.sub("^/format", "", re.sub("^/format/tags", "/structures", pointer))


def _is_legacy_tag(document: object) -> bool:
    return isinstance(document, dict) and "structures" in document
