"""Times the structural tag of a reply with many tools, compared with XGrammar.

    python -m benchmarks tools TOOLS.json

Each tool is called once, after a sentence of prose, with a value for each of its parameters.
"""

import argparse
import json
from pathlib import Path
from time import process_time

import numpy as np

from benchmarks.compiler.replay import replay_tokens
from benchmarks.support.engines import LmfeCompile, XGrammar
from fsmcompile import read_tools, reply_tag
from tests.oracles.styles import format_arguments
from tests.support.real_tokenizers import NAMES, load_tokenizer

_PROSE = "I will look that up in the repository first, and then tell you what I find.\n"
_TEXT = "Fix the flaky test in the release workflow"
_CALLS = {
    "llama": lambda name, arguments: json.dumps({"name": name, "parameters": arguments}),
    "qwen_3": lambda name, arguments: (
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    ),
    "qwen_3_coder": lambda name, arguments: (
        f"<tool_call>\n<function={name}>\n{format_arguments('qwen_xml', arguments)}\n"
        "</function>\n</tool_call>"
    ),
}


def make_example(schema):
    """Return a simple example value for `schema`."""
    schema = next(iter(schema.get("anyOf", schema.get("oneOf", ()))), schema)
    kind = schema.get("type", "object" if "properties" in schema else "string")
    if "enum" in schema:
        return schema["enum"][0]
    match kind[0] if isinstance(kind, list) else kind:
        case "object":
            return {
                key: make_example(subschema)
                for key, subschema in schema.get("properties", {}).items()
            }
        case "array":
            return [make_example(schema.get("items", {}))] * max(schema.get("minItems", 0), 1)
        case "integer" | "number":
            return schema.get("minimum", 42)
        case "boolean":
            return True
    return _TEXT[: schema.get("maxLength")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", type=Path)
    parser.add_argument("--tokenizer", choices=NAMES, default="llama3")
    parser.add_argument("--families", nargs="+", choices=_CALLS, default=list(_CALLS))
    arguments = parser.parse_args()
    tokenizer = load_tokenizer(arguments.tokenizer)
    row = np.zeros((len(tokenizer) + 31) // 32, np.int32)
    engines = LmfeCompile(tokenizer, row), XGrammar(tokenizer, row)
    tools = json.loads(arguments.tools.read_bytes())

    print("| Family | Engine | Compile | Step p50 | Step p99 | Mean step | Replies |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for family in arguments.families:
        warm_up = reply_tag({"name": "f", "parameters": {}}, family=family, reasoning=False)
        tag = reply_tag(tools, family=family, reasoning=False)
        texts = (
            _PROSE + _CALLS[family](tool.name, make_example(tool.parameters))
            for tool in read_tools(tools)
        )
        replies = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
        for engine in engines:
            engine.compile_tag(warm_up)
            start_time = process_time()
            compiled = engine.compile_tag(tag)
            seconds, times = process_time() - start_time, []
            accepted = sum(
                replay_tokens(engine, compiled, tokens, row, times) for tokens in replies
            )
            steps = np.array([*np.percentile(times, [50, 99]), np.mean(times)]) / 1000
            step_columns = " | ".join(f"{step_time:,.1f} µs" for step_time in steps)
            print(
                f"| {family} | {engine.package} | {seconds:.2f} s | {step_columns} | {accepted} |"
            )


if __name__ == "__main__":
    main()
