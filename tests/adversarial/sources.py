"""Seeded random sources of every kind, each with a validator independent of the compiler."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

import lark

from fsmcompile import Options, grammar_automaton, regex_automaton, schema_automaton
from fsmcompile.tags import structural_tag_automaton
from tests.adversarial.schemas import KEYS, generate_object_schema, generate_schema
from tests.oracles import styles
from tests.oracles.validator import list_validation_errors

_BRACKETS = [("(", ")"), ("[", "]"), ("{", "}"), ("<a>", "</a>"), ("[[", "]]")]
_TERMINALS = ['"a"', '"b"', '"ab"', '"1"', '":"', "/[ab]{1,3}/", "/[0-9]+/", '/"[ab(]*"/']
_REGEX_ATOMS = ["a", "[ab]", r"\d", "(?:ab|a)", r"[\[\]]", r"(?:\(a?\))", "[^,<]", "é"]
_REGEX_REPEATS = ["", "?", "*", "+", "{2}", "{1,3}", "{0,17}", "{3,20}"]
_PHRASE_VALUES = [1, 12, None, "a", "ab", [], [1], {}]
_CALL = re.compile(r"<call=(\d)>(.*?)\n</call>", re.DOTALL)


class RandomSource(NamedTuple):
    """Attributes:
    build_automaton: takes `definition` and `Options`.
    is_valid: takes the text of a finished output.
    styles: the argument styles other than JSON in which it has objects.
    """

    definition: object
    build_automaton: Callable
    is_valid: Callable[[str], bool]
    styles: tuple[str, ...] = ()


def generate_phrases(source, rng):
    """Members and items for one walk. They have few distinct keys, so that keys repeat."""
    keys = rng.sample(KEYS, rng.choice([1, 2, 2, 3, 5]))
    values = [json.dumps(value, separators=(",", ":")) for value in _PHRASE_VALUES]
    phrases = [*(f'"{key}":' for key in keys), *values]
    for style in source.styles:
        members = (
            styles.format_arguments(style, {key: value}) for key in keys for value in _PHRASE_VALUES
        )
        phrases += (member[1:-1] if style == "gemma" else member for member in members)
    phrases += [f",{phrase}" for phrase in phrases]
    return [phrase.encode() for phrase in [*phrases, "{", "[", "(", "<call=0>", "<call=1>"]]


def generate_options(rng):
    """The defaults, or limits that are low enough for a short walk to reach."""
    if rng.random() < 0.3:
        return Options()
    return Options(
        property_order=rng.choice(["required", "any", "declared"]),
        extra_properties=rng.random() < 0.4,
        whitespace=rng.choice(["printed", "any"]),
        max_whitespace=rng.choice([0, 0, 1, 3]),
        max_digits=rng.choice([2, 3, 7]),
        max_depth=rng.choice([0, 1, 2, 3, 4, 7, 8]),
        max_states=rng.choice([3_000, 100_000, 100_000]),
        max_items=rng.choice([None, None, 8]),
        max_length=rng.choice([None, None, 20]),
    )


def generate_schema_source(rng, generate=generate_schema):
    schema = generate(rng)

    def is_valid(text):
        try:
            return not list_validation_errors(schema, text)
        except json.JSONDecodeError:
            return False

    return RandomSource(schema, schema_automaton, is_valid)


def generate_regex_source(rng):
    def generate_sequence():
        atoms = rng.choices(_REGEX_ATOMS, k=rng.randint(1, 3))
        return "".join(atom + rng.choice(_REGEX_REPEATS) for atom in atoms)

    regex = "|".join(generate_sequence() for _ in range(rng.randint(1, 2)))
    return RandomSource(regex, regex_automaton, lambda text: bool(re.fullmatch(regex, text, re.A)))


def generate_grammar_source(rng):
    """A Lark grammar of mutually recursive rules, most of whose calls are within brackets."""
    names = ["start", "item", "group"][: rng.randint(1, 3)]

    def generate_alternative():
        (opening, closing), callee = rng.choice(_BRACKETS), rng.choice(names)
        terminal = rng.choice(_TERMINALS)
        inside = rng.choice(
            [
                callee,
                f"{callee}*",
                f'({callee} ("," {callee})*)?',
                f'{callee} ("," {rng.choice(names)})~1..3',
                f'{terminal} ":" {callee}',
            ]
        )
        group = f'"{opening}" {inside} "{closing}"'
        unbracketed = [f'{callee} "," {terminal}', f'"-" {callee}']
        return rng.choice([group, group, group, f"{group} {terminal}?", *unbracketed])

    rules = []
    for name in names:
        alternatives = {generate_alternative(): None for _ in range(rng.randint(1, 3))}
        rules.append(f"{name}: {' | '.join([rng.choice(_TERMINALS), *alternatives])}")
    grammar = "\n".join(rules) + rng.choice(["", "", '\n%ignore " "'])
    parser = lark.Lark(grammar, lexer="dynamic_complete", ambiguity="forest")

    def is_valid(text):
        try:
            parser.parse(text)
        except lark.UnexpectedInput:
            return False
        return True

    return RandomSource(grammar, grammar_automaton, is_valid)


def _generate_tag_content(rng):
    """A format for the content of a tag, and the validator of that content."""
    roll = rng.random()
    if roll < 0.1:
        source = generate_regex_source(rng)
        return {"type": "regex", "pattern": source.definition}, source.is_valid
    if roll < 0.25:
        source = generate_grammar_source(rng)
        return {"type": "grammar", "grammar": source.definition}, source.is_valid
    if roll < 0.55:
        source = generate_schema_source(rng)
        return {"type": "json_schema", "json_schema": source.definition}, source.is_valid
    source, style = (
        generate_schema_source(rng, generate_object_schema),
        rng.choice(styles.STYLE_NAMES),
    )

    def is_valid(text):
        return any(
            source.is_valid(json.dumps(value)) for value in styles.parse_arguments(style, text)
        )

    return {"type": "json_schema", "json_schema": source.definition, "style": style}, is_valid


def generate_tag_source(rng):
    """Calls of one or two tags, in free text or with a separator between them."""
    contents, validators = zip(
        *(_generate_tag_content(rng) for _ in range(rng.randint(1, 2))), strict=True
    )
    tags = [
        {"type": "tag", "begin": f"<call={index}>", "content": content, "end": "\n</call>"}
        for index, content in enumerate(contents)
    ]
    if rng.random() < 0.5:
        reply = {"type": "triggered_tags", "triggers": ["<call="]}
        between_calls = re.compile(r"(?!.*<call=).*", re.DOTALL)
    else:
        reply = {"type": "tags_with_separator", "separator": ","}
        between_calls = re.compile(",?")

    def is_valid(text):
        parts = _CALL.split(text)
        calls = list(zip(parts[1::3], parts[2::3], strict=True))
        return (
            bool(calls)
            and all(map(between_calls.fullmatch, parts[::3]))
            and all(validators[int(index)](content) for index, content in calls)
        )

    tag = {"type": "structural_tag", "format": reply | {"tags": tags, "at_least_one": True}}
    used_styles = tuple(content["style"] for content in contents if "style" in content)
    return RandomSource(tag, structural_tag_automaton, is_valid, used_styles)


GENERATORS = {
    "schema": generate_schema_source,
    "tag": generate_tag_source,
    "grammar": generate_grammar_source,
    "regex": generate_regex_source,
}
