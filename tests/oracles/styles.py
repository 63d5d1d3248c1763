"""A serializer and a parser for each argument style, based on the models' chat templates."""

import html
import itertools
import json
import re

NS, QUOTE, DSML = "]<]minimax[>[", '<|"|>', "\uff5cDSML\uff5c"
TYPES = {str: "string", bool: "boolean", dict: "object", list: "array", type(None): "null"}

# The template of one member, for each style whose nested values are JSON.
FLAT_TEMPLATES = {
    "qwen_xml": "<parameter={key}>{label}{pad}{value}{pad}</parameter>",
    "minimax_xml": '<parameter name="{key}">{label}{value}</parameter>',
    "glm_xml": "<arg_key>{key}</arg_key>{space}<arg_value>{label}{value}</arg_value>",
    "deepseek_xml": f'<{DSML}parameter name="{{key}}"{{label}}>{{value}}</{DSML}parameter>',
    "deepseek_v4_1_xml": f'<{DSML} parameter name="{{key}}"{{label}}>{{value}}</{DSML} parameter>',
    "kimi_k3_xml": '<|open|>argument key="{key}"{label}<|sep|>{value}<|close|>argument<|sep|>',
}
STYLE_NAMES = [*FLAT_TEMPLATES, "cohere_xml", "minimax_m3_xml", "gemma"]


def format_type_label(style, value):
    name = TYPES.get(type(value), "number")
    if style == "cohere_xml":
        name = {"string": "raw", "object": "dict", "array": "list"}.get(name, "json")
    if style.startswith("deepseek"):
        return f' string="{json.dumps(name == "string")}"'
    return f' type="{name}"' if style in ("kimi_k3_xml", "cohere_xml") else ""


def format_unquoted(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def format_arguments(style, value):
    if style in FLAT_TEMPLATES:
        fields = (
            {"key": key, "label": format_type_label(style, child), "value": format_unquoted(child)}
            for key, child in value.items()
        )
        return "\n".join(
            FLAT_TEMPLATES[style].format(pad="\n", space="", **field) for field in fields
        )
    if not isinstance(value, dict | list):
        return (
            f"{QUOTE}{value}{QUOTE}"
            if style == "gemma" and type(value) is str
            else format_unquoted(value)
        )
    members = value.items() if isinstance(value, dict) else [(None, child) for child in value]
    members = [
        (key, format_type_label(style, child), format_arguments(style, child))
        for key, child in members
    ]
    if style == "gemma":
        body = ",".join(text if key is None else f"{key}:{text}" for key, _, text in members)
        return f"{{{body}}}" if isinstance(value, dict) else f"[{body}]"
    if style == "cohere_xml":
        names = ["" if key is None else f' name="{html.escape(key)}"' for key, _, _ in members]
        return "".join(
            f"<cofl:value{name}{kind}>{text}</cofl:value>"
            for name, (_, kind, text) in zip(names, members, strict=True)
        )
    return "".join(f"{NS}<{key or 'item'}>{text}{NS}</{key or 'item'}>" for key, _, text in members)


def parse_arguments(style, text):
    """Return every value that `text` can denote. Without a type label, `1` is ambiguous."""
    if style == "gemma":
        return [parse_gemma(text)]
    if style in FLAT_TEMPLATES:
        return enumerate_objects(parse_flat_members(style, text))
    parse_members = parse_cohere_members if style == "cohere_xml" else parse_minimax_members
    return enumerate_objects(parse_members(MarkupScanner(text), ""))


def enumerate_objects(members):
    """Return the objects for `members`, a list of (key, candidate values) pairs.

    Only the first 1,000 combinations, in which the first member varies fastest, and the last
    combination are returned.
    """
    keys = [key for key, _ in members]
    choices = [values for _, values in members[::-1]]
    combinations = list(itertools.islice(itertools.product(*choices), 1000))
    if len(combinations) == 1000:
        combinations.append([values[-1] for values in choices])
    return [dict(zip(keys, values[::-1], strict=True)) for values in combinations]


def parse_ambiguous_value(text):
    try:
        return [json.loads(text), text]
    except ValueError:
        return [text]


def parse_flat_members(style, text):
    fields = {"key": "(.*?)", "value": "(.*?)", "pad": "", "space": r"\s*"}
    fields["label"] = r'( \w+="\w+")' if format_type_label(style, "") else "()"
    pattern = re.sub(
        r"\\\{(\w+)\\\}", lambda name: fields[name[1]], re.escape(FLAT_TEMPLATES[style])
    )
    scanner, members = MarkupScanner(text), []
    while match := scanner.consume_pattern(rf"\s*{pattern}"):
        key, kind, value = match.groups()
        if style in ("qwen_xml", "minimax_xml"):
            value = value.removeprefix("\n").removesuffix("\n")
        values = [
            candidate
            for candidate in parse_ambiguous_value(value)
            if format_type_label(style, candidate) == kind
        ]
        members.append((html.unescape(key) if style == "kimi_k3_xml" else key, values))
    assert scanner.consume_pattern(r"\s*\Z")
    return members


class MarkupScanner:
    def __init__(self, text):
        self.text, self.position = text, 0

    def consume_pattern(self, pattern):
        match = re.compile(pattern, re.DOTALL).match(self.text, self.position)
        self.position = match.end() if match else self.position
        return match


def parse_cohere_members(scanner, end):
    members = []
    while match := scanner.consume_pattern(r'\s*<cofl:value(?: name="([^"]*)")? type="(\w+)">'):
        if match[2] in ("dict", "list"):
            inner = parse_cohere_members(scanner, "</cofl:value>")
            [value] = (
                enumerate_objects(inner) if match[2] == "dict" else [[item for _, [item] in inner]]
            )
        else:
            value = scanner.consume_pattern("(.*?)</cofl:value>")[1]
            value = json.loads(value) if match[2] == "json" else value
        members.append((match[1] and html.unescape(match[1]), [value]))
    assert scanner.consume_pattern(rf"\s*{end}" + (r"\Z" if not end else ""))
    return members


def parse_minimax_members(scanner, end):
    namespace, members = re.escape(NS), []
    while match := scanner.consume_pattern(rf"\s*{namespace}<([^/>][^>]*)>"):
        closing = rf"{namespace}</{re.escape(match[1])}>"
        if text := scanner.consume_pattern(rf"((?:(?!{namespace}).)*){closing}"):
            values = parse_ambiguous_value(text[1]) + ([] if text[1] else [[], {}])
        else:
            inner = parse_minimax_members(scanner, closing)
            values = enumerate_objects(inner)
            if all(key == "item" for key, _ in inner):
                values += [
                    [*items.values()]
                    for items in enumerate_objects(
                        [*enumerate(candidates for _, candidates in inner)]
                    )
                ]
        members.append((match[1], values))
    assert scanner.consume_pattern(rf"\s*{end}" + (r"\Z" if not end else ""))
    return members


def parse_gemma(text):
    parts = text.split(QUOTE)
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[::2] = (re.sub(r"([{,]\s*)([^\s\[\]{},:]+):", r'\1"\2":', part) for part in parts[::2])
    return json.loads("".join(parts))
