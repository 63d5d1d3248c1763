"""Walks the masks of every MaskBench schema at random, and validates each output with jsonschema.

    python -m benchmarks soundness DIRECTORY [--every 10] [--walks 5]

Schemas alternate between the default options and `extra_properties`. Exits with 1 if an output
is invalid; an empty mask fails an assertion.
"""

import argparse
import json
from collections import Counter
from pathlib import Path

from fsmcompile import CompileError, Options, Vocabulary, compile_json_schema
from tests.oracles.validator import list_validation_errors
from tests.support.real_tokenizers import NAMES, load_tokenizer
from tests.support.walks import sample_texts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="MaskBench's JSON files")
    parser.add_argument("--every", type=int, default=1, help="use every Nth file")
    parser.add_argument("--walks", type=int, default=5, help="outputs for each schema")
    parser.add_argument("--tokenizer", choices=NAMES, default="mistral")
    arguments = parser.parse_args()
    vocabulary = Vocabulary.from_tokenizer(load_tokenizer(arguments.tokenizer))
    counts = Counter()
    for seed, path in enumerate(sorted(arguments.directory.glob("*.json"))[:: arguments.every]):
        schema = json.loads(path.read_bytes())["schema"]
        try:
            # The validator ignores `nullable`, so the compiler must ignore it too.
            options = Options(extra_properties=seed % 2 == 1, nullable=False)
            table = compile_json_schema(schema, vocabulary, options)
        except CompileError:
            counts["schemas refused"] += 1
            continue
        counts["schemas walked"] += 1
        for text in sample_texts(table, vocabulary, arguments.walks, seed, slack=80):
            problems = list_validation_errors(schema, text)
            counts["invalid outputs" if problems else "valid outputs"] += 1
            if problems:
                print(path.stem, problems[0][:300], flush=True)
    print(dict(counts))
    raise SystemExit(counts["invalid outputs"] > 0)


if __name__ == "__main__":
    main()
