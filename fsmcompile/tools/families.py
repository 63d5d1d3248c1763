"""The syntax of reasoning and tool calls in each model family, from which `reply.py` builds tags.

The family names are those of XGrammar, and therefore of vLLM and SGLang.
"""

from dataclasses import dataclass, replace

# Placeholders in `CallSyntax.begins` for the tool's name and for the index of the call.
NAME_PLACEHOLDER, INDEX_PLACEHOLDER = "$name", "$index"


@dataclass(frozen=True)
class CallSyntax:
    """The syntax of one tool call.

    Attributes:
        begins: the alternative prefixes of a call, up to its arguments.
        style: the syntax of the arguments, as the `style` of a structural tag.
        excludes: substrings that no string argument may contain.
    """

    begins: tuple[str, ...]
    end: str
    style: str = "json"
    excludes: tuple[str, ...] = ()


@dataclass(frozen=True)
class SectionSyntax:
    """The markers around a group of calls.

    Attributes:
        lead: the text before the section if a call is required.
        last: whether the section ends the reply even if calls are optional.
        text_follows: whether text may follow the section even if a call is required.
    """

    begin: str
    end: str
    separator: str = ""
    lead: str = ""
    last: bool = False
    text_follows: bool = False


@dataclass(frozen=True)
class ReasoningSyntax:
    """The syntax of the reasoning block that precedes the answer.

    Attributes:
        after: the text after `end`.
        in_prompt: whether the prompt ends with `begin` when reasoning is enabled.
        excludes: substrings that the block must not contain.
        lenient: whether `excludes` is ignored in a block that the prompt opened.
        disabled: the text that replaces the block when reasoning is disabled.
        bare_end: whether, in "auto" mode, the model can skip reasoning by generating only `end`.
    """

    begin: str = "<think>"
    end: str = "</think>"
    after: str = ""
    in_prompt: bool = True
    excludes: tuple[str, ...] = ("<think>", "</think>")
    lenient: bool = False
    disabled: str = ""
    bare_end: bool = False


@dataclass(frozen=True)
class InlineFamily:
    """A family whose reply is free text, in which `trigger` starts a call or a section of calls.

    Attributes:
        excludes: substrings that the text must not contain.
        trigger_is_text: whether `trigger` is ordinary text, which a reply without calls may
            contain.
    """

    trigger: str
    call: CallSyntax
    section: SectionSyntax | None = None
    reasoning: ReasoningSyntax | None = ReasoningSyntax()
    excludes: tuple[str, ...] = ReasoningSyntax.excludes
    trigger_is_text: bool = False


@dataclass(frozen=True)
class BlockFamily:
    """A family whose reply is a reasoning block, a text block, a section of calls, and `end`.

    Attributes:
        text: the begin and end markers of the text block. If reasoning is disabled, the prompt
            contains the begin marker.
    """

    call: CallSyntax
    section: SectionSyntax
    reasoning: ReasoningSyntax
    text: tuple[str, str]
    end: str


@dataclass(frozen=True)
class MessageFamily:
    """A family whose reply is a sequence of messages: reasoning, text, or one call each.

    Attributes:
        reasoning: the prefix of a reasoning message.
        text: the prefix of a text message.
        ends: the alternative end markers of both.
    """

    call: CallSyntax
    reasoning: str
    text: str
    ends: tuple[str, ...]
    separator: str


Family = InlineFamily | BlockFamily | MessageFamily

_THINK = ReasoningSyntax.excludes
_SPACED = ReasoningSyntax(after="\n\n")
_TOOL_CALL = "<tool_call>"


def _make_dsml_family(section: str, invoke: str, style: str, last: bool) -> InlineFamily:
    """Return a family in DeepSeek's markup, with the element names `section` and `invoke`."""
    return InlineFamily(
        f"<｜DSML｜{section}>",
        CallSyntax(
            (f'<｜DSML｜{invoke} name="{NAME_PLACEHOLDER}">\n',), f"</｜DSML｜{invoke}>\n", style
        ),
        SectionSyntax(f"<｜DSML｜{section}>\n", f"</｜DSML｜{section}>", lead="\n\n", last=last),
    )


_DEEPSEEK = SectionSyntax("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
_QWEN_XML = InlineFamily(
    "<tool_call>\n<function=",
    CallSyntax(
        (f"<tool_call>\n<function={NAME_PLACEHOLDER}>\n",),
        "\n</function>\n</tool_call>",
        "qwen_xml",
    ),
    reasoning=_SPACED,
)
_COHERE = ("<|START_THINKING|>", "<|END_THINKING|>")
_GEMMA = ("<|channel>", "<channel|>")
_GLM = (*_THINK, "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
_MIMO = (*_THINK, "</tool_call>", "<function=")
_RECIPIENT = f" to=functions.{NAME_PLACEHOLDER}"  # in the header of a Harmony call
_M3 = "]<]minimax[>["
_M3_MARKERS = (
    "<mm:think>",
    "</mm:think>",
    f"{_M3}</tool_call>",
    f"{_M3}<invoke",
    f"{_M3}</invoke>",
)

FAMILIES: dict[str, Family] = {
    "cohere": InlineFamily(
        "<cofl:tool_calls>",
        CallSyntax(
            (f'<cofl:tool_call id="{INDEX_PLACEHOLDER}" name="{NAME_PLACEHOLDER}">',),
            "</cofl:tool_call>",
            "cohere_xml",
        ),
        SectionSyntax("<cofl:tool_calls>", "</cofl:tool_calls>"),
        ReasoningSyntax(*_COHERE, excludes=_COHERE, lenient=True),
        excludes=_COHERE,
    ),
    "deepseek_r1": InlineFamily(
        _DEEPSEEK.begin,
        CallSyntax(
            (f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{NAME_PLACEHOLDER}\n```json\n",),
            "\n```<｜tool▁call▁end｜>",
        ),
        replace(_DEEPSEEK, separator="\n"),
    ),
    "deepseek_v3_1": InlineFamily(
        _DEEPSEEK.begin,
        CallSyntax(
            (f"<｜tool▁call▁begin｜>{NAME_PLACEHOLDER}<｜tool▁sep｜>",), "<｜tool▁call▁end｜>"
        ),
        _DEEPSEEK,
    ),
    "deepseek_v3_2": _make_dsml_family("function_calls", "invoke", "deepseek_xml", last=False),
    "deepseek_v4": _make_dsml_family("tool_calls", "invoke", "deepseek_xml", last=True),
    "deepseek_v4_1": _make_dsml_family(" calls", " invoke", "deepseek_v4_1_xml", last=True),
    "exaone": InlineFamily(
        _TOOL_CALL,
        CallSyntax((f'<tool_call>{{"name": "{NAME_PLACEHOLDER}", "arguments": ',), "}</tool_call>"),
        reasoning=replace(_SPACED, lenient=True),
    ),
    "gemma_4": InlineFamily(
        "<|tool_call>",
        CallSyntax(
            (f"<|tool_call>call:{NAME_PLACEHOLDER}",),
            "<tool_call|>",
            "gemma",
            excludes=(*_GEMMA, "<|tool_call>", "<tool_call|>"),
        ),
        reasoning=ReasoningSyntax(
            "<|channel>thought\n", "<channel|>", in_prompt=False, excludes=(*_GEMMA, "<|tool_call>")
        ),
        excludes=_GEMMA,
    ),
    "glm_4_7": InlineFamily(
        _TOOL_CALL,
        CallSyntax((f"<tool_call>{NAME_PLACEHOLDER}",), "</tool_call>", "glm_xml"),
        reasoning=ReasoningSyntax(excludes=(*_GLM, _TOOL_CALL)),
        excludes=_GLM,
    ),
    "harmony": MessageFamily(
        CallSyntax(
            (
                f"<|channel|>commentary{_RECIPIENT}<|constrain|>json<|message|>",
                f"{_RECIPIENT}<|channel|>commentary <|constrain|>json<|message|>",
                f"{_RECIPIENT}<|channel|>commentary json<|message|>",
            ),
            "<|call|>",
        ),
        reasoning="<|channel|>analysis<|message|>",
        text="<|channel|>final<|message|>",
        ends=("<|end|>", "<|return|>"),
        separator="<|start|>assistant",
    ),
    "kimi": InlineFamily(
        "<|tool_calls_section_begin|>",
        CallSyntax(
            (
                f"<|tool_call_begin|>functions.{NAME_PLACEHOLDER}:{INDEX_PLACEHOLDER}<|tool_call_argument_begin|>",
            ),
            "<|tool_call_end|>",
        ),
        SectionSyntax("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        ReasoningSyntax(lenient=True),
        excludes=(*_THINK, "<|tool_call_begin|>"),
    ),
    "kimi_k3": BlockFamily(
        CallSyntax(
            (f'<|open|>call tool="{NAME_PLACEHOLDER}" index="{INDEX_PLACEHOLDER}"<|sep|>',),
            "<|close|>call<|sep|>",
            "kimi_k3_xml",
            excludes=("<|open|>", "<|close|>", "<|sep|>"),
        ),
        SectionSyntax("<|open|>tools<|sep|>", "<|close|>tools<|sep|>"),
        ReasoningSyntax(
            "<|open|>think<|sep|>", "<|close|>think<|sep|>", excludes=("<|open|>", "<|close|>")
        ),
        text=("<|open|>response<|sep|>", "<|close|>response<|sep|>"),
        end="<|close|>message<|sep|>",
    ),
    "llama": InlineFamily(
        '{"name": ',
        CallSyntax((f'{{"name": "{NAME_PLACEHOLDER}", "parameters": ',), "}"),
        reasoning=None,
        trigger_is_text=True,
    ),
    "mimo": InlineFamily(
        _TOOL_CALL,
        CallSyntax(
            (f"<tool_call><function={NAME_PLACEHOLDER}>",), "</function></tool_call>", "qwen_xml"
        ),
        reasoning=ReasoningSyntax(in_prompt=False, excludes=(*_MIMO, _TOOL_CALL)),
        excludes=_MIMO,
    ),
    "minimax": InlineFamily(
        "<minimax:tool_call>",
        CallSyntax((f'<invoke name="{NAME_PLACEHOLDER}">\n',), "</invoke>\n", "minimax_xml"),
        SectionSyntax("<minimax:tool_call>\n", "</minimax:tool_call>", lead="\n"),
        replace(_SPACED, lenient=True, disabled="\n</think>\n\n\n\n"),
    ),
    "minimax_m3": InlineFamily(
        f"{_M3}<tool_call>",
        CallSyntax(
            (f'{_M3}<invoke name="{NAME_PLACEHOLDER}">',), f"{_M3}</invoke>\n", "minimax_m3_xml"
        ),
        SectionSyntax(f"{_M3}<tool_call>\n", f"{_M3}</tool_call>", text_follows=True),
        ReasoningSyntax(
            "<mm:think>", "</mm:think>", excludes=(*_M3_MARKERS, f"{_M3}<tool_call>"), bare_end=True
        ),
        excludes=_M3_MARKERS,
    ),
    "qwen_3": InlineFamily(
        _TOOL_CALL,
        CallSyntax(
            (f'<tool_call>\n{{"name": "{NAME_PLACEHOLDER}", "arguments": ',), "}\n</tool_call>"
        ),
        reasoning=_SPACED,
    ),
    "qwen_3_5": _QWEN_XML,
    "qwen_3_coder": _QWEN_XML,
}
