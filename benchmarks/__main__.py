"""Runs a benchmark: `python -m benchmarks NAME [ARGUMENTS]`. Without a name, lists them."""

import ast
import runpy
import sys
from importlib import import_module
from pathlib import Path

SUBJECTS = "correctness", "compiler", "runtime", "serving"


def find_benchmarks(subject):
    return sorted((Path(__file__).parent / subject).glob("[!_]*.py"))


def print_benchmarks():
    """Docstrings are parsed, since importing a benchmark needs its peers."""
    print("usage: python -m benchmarks NAME [ARGUMENTS]")
    for subject in SUBJECTS:
        print(f"\n{import_module(f'benchmarks.{subject}').__doc__}")
        for path in find_benchmarks(subject):
            summary = ast.get_docstring(ast.parse(path.read_bytes())).splitlines()[0]
            print(f"  {path.stem:15}{summary}")


def main():
    modules = {
        path.stem: f"benchmarks.{subject}.{path.stem}"
        for subject in SUBJECTS
        for path in find_benchmarks(subject)
    }
    name = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if name in modules:
        runpy.run_module(modules[name], run_name="__main__", alter_sys=True)
    else:
        print_benchmarks()
        sys.exit(None if name in ("-h", "--help") else f"there is no benchmark named {name!r}")


if __name__ == "__main__":
    main()
