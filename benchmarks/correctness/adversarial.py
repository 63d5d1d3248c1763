"""Walks random schemas, tags, grammars and regexes adversarially, and validates each output.

    python -m benchmarks adversarial [--sources 2000] [--walks 10] [--first-seed 0]

The walks favour repeated keys and items, limits, and tokens that cross several brackets. Exits
with 1 if an output is invalid, a mask is empty or differs from `advance`, or a budget is missed.
"""

import argparse
import traceback
from collections import Counter
from itertools import count, cycle

from tests.adversarial.trials import run_trial

_KINDS = ["schema"] * 11 + ["tag"] * 5 + ["grammar"] * 3 + ["regex"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sources", type=int, default=2000, help="excluding refused sources")
    parser.add_argument("--walks", type=int, default=10, help="outputs for each source")
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    walked, refused, failed, output_count = Counter(), Counter(), Counter(), 0
    for seed, kind in zip(count(arguments.first_seed), cycle(_KINDS)):
        if walked.total() + failed.total() == arguments.sources:
            break
        try:
            outputs = run_trial(kind, seed, arguments.walks)
        except Exception:  # A validator's parse error is a failure too.
            traceback.print_exc(limit=0)
            failed[kind] += 1
            continue
        (walked if outputs else refused)[kind] += 1
        output_count += len(outputs)
    print(f"{output_count:,} valid outputs")
    for label, counts in {"walked": walked, "refused": refused, "failed": failed}.items():
        print(f"{counts.total():,} sources {label}: {dict(counts)}")
    raise SystemExit(failed.total() > 0)


if __name__ == "__main__":
    main()
