"""Runs the official JSON Schema Test Suite, with undeclared keys and any key order.

    python -m benchmarks conformance DIRECTORY [--failures]

Remote references, `format.json` and the optional tests are skipped. Exits with 1 if an invalid
instance is accepted.
"""

import argparse
import json
from collections import Counter
from pathlib import Path

from benchmarks.support.reports import print_table
from fsmcompile import CompileError, Options, compile_json_schema
from fsmcompile.inspection import BYTE_VOCABULARY
from tests.support.walks import accepts_bytes

DRAFTS = {
    "draft4": "http://json-schema.org/draft-04/schema#",
    "draft7": "http://json-schema.org/draft-07/schema#",
    "draft2020-12": "https://json-schema.org/draft/2020-12/schema",
}
OPTIONS = Options(extra_properties=True, property_order="any")


def run_group(group, uri):
    """Return `(test, is_accepted, compile error or "")` for each test. `uri` selects the draft."""
    schema = group["schema"]
    try:
        table = compile_json_schema(
            {"$schema": uri} | schema if isinstance(schema, dict) else schema,
            BYTE_VOCABULARY,
            OPTIONS,
        )
    except CompileError as error:
        return [(test, False, error) for test in group["tests"]]
    texts = (json.dumps(test["data"], ensure_ascii=False) for test in group["tests"])
    return [(test, accepts_bytes(table, next(texts)), "") for test in group["tests"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="the suite's checkout")
    parser.add_argument("--failures", action="store_true", help="list the failing tests")
    arguments = parser.parse_args()
    rows = []
    for draft, uri in DRAFTS.items():
        counts = Counter()
        for path in sorted((arguments.directory / "tests" / draft).glob("*.json")):
            if path.name in ("format.json", "refRemote.json"):
                continue
            for group in json.loads(path.read_bytes()):
                for test, accepted, refusal in run_group(group, uri):
                    counts[test["valid"], accepted] += 1
                    if arguments.failures and accepted != test["valid"]:
                        print(
                            draft, path.stem, group["description"], test["data"], refusal, sep=" | "
                        )
        valid, invalid = (
            counts[is_valid, True] + counts[is_valid, False] for is_valid in (True, False)
        )
        share = f"{counts[True, True]} of {valid} ({counts[True, True] / valid:.1%})"
        rows.append([draft, share, f"{counts[False, True]} of {invalid}"])
    print_table(["draft", "valid accepted", "invalid accepted"], rows)
    raise SystemExit(any(not row[2].startswith("0 ") for row in rows))


if __name__ == "__main__":
    main()
