"""Counts the MaskBench documents that a model can generate if it ignores the schema's key order.

    python -m benchmarks whole_answers DIRECTORY [--every 10] [--failures]

The benchmark takes each schema's first valid instance, if that uses only declared keys, and
shuffles the keys of every object. A simulated model then writes the first of its remaining keys
that the table allows, and closes the object if none is allowed. The answer is whole if the result
is accepted and equals the instance. The benchmark also counts the tables with one-word states.
"""

import argparse
import json
import random
from collections import Counter
from multiprocessing import Pool
from pathlib import Path

from benchmarks.support.reports import print_table
from fsmcompile import Vocabulary
from fsmcompile.inspection import BYTE_VOCABULARY
from tests.support.real_tokenizers import load_tokenizer
from tests.support.shuffled_documents import compile_schema, feed_text, shuffle_keys, write_document


def _iter_objects(value):
    if isinstance(value, dict):
        yield value
    for child in (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    ):
        yield from _iter_objects(child)


def collect_declared_keys(schema):
    properties = (
        subschema["properties"]
        for subschema in _iter_objects(schema)
        if isinstance(subschema.get("properties"), dict)
    )
    return {key for keys in properties for key in keys}


def evaluate_schema(path):
    """Return the Boolean result of each measure that applies to the MaskBench file `path`."""
    case, verdicts = json.loads(path.read_bytes()), {}
    if table := compile_schema(case["schema"], _vocabulary):
        verdicts["states fit one word"] = table.state_words == 1
    valid = [test["data"] for test in case.get("tests", ()) if test["valid"]]
    if valid and {
        key for value in _iter_objects(valid[0]) for key in value
    } <= collect_declared_keys(case["schema"]):
        document = shuffle_keys(valid[0], random.Random(path.stem))
        table = compile_schema(case["schema"], BYTE_VOCABULARY)
        verdicts["whole answers"] = bool(table) and table.is_accepting(
            write_document(table, table.start, document)
        )
        table, text = (
            compile_schema(case["schema"], BYTE_VOCABULARY, property_order="any"),
            json.dumps(document, ensure_ascii=False),
        )
        verdicts['accepted as shuffled, under "any"'] = bool(table) and table.is_accepting(
            feed_text(table, table.start, text)
        )
    return verdicts


def _load_vocabulary():
    global _vocabulary
    _vocabulary = Vocabulary.from_tokenizer(load_tokenizer("llama3"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="MaskBench's JSON files")
    parser.add_argument("--every", type=int, default=1, help="use every Nth file")
    parser.add_argument("--failures", action="store_true", help="list the failing schemas")
    arguments = parser.parse_args()
    paths = sorted(arguments.directory.glob("*.json"))[:: arguments.every]
    totals, passed = Counter(), Counter()
    with Pool(initializer=_load_vocabulary) as pool:
        for path, verdicts in zip(paths, pool.imap(evaluate_schema, paths, 8), strict=True):
            for measure, verdict in verdicts.items():
                totals[measure], passed[measure] = totals[measure] + 1, passed[measure] + verdict
                if arguments.failures and not verdict:
                    print(path.stem, measure, sep=": not ")
    rows = [
        [measure, f"{passed[measure]:,} of {total:,}", f"{passed[measure] / total:.1%}"]
        for measure, total in totals.items()
    ]
    print_table(["measure", "schemas", "share"], rows)


if __name__ == "__main__":
    main()
