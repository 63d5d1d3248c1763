"""Times the compilation of grammars, compared with XGrammar and llguidance.

    python -m benchmarks grammars [FILE ...] [--tokenizer llama3]

Each compile runs in a separate process, forked after the engines are warmed up, so no part of the
grammar is cached. The result is the median processor time of five runs. llguidance defers most of
its work to the decoding steps, and its time includes only the first mask.
"""

import argparse
import gc
import multiprocessing
from pathlib import Path
from statistics import median
from time import process_time

import llguidance.hf
import xgrammar

from benchmarks.support.reports import print_table
from fsmcompile import CompileError, Vocabulary, compile_grammar
from fsmcompile.grammar.lark import is_lark
from tests.compiler import test_grammar, test_lark
from tests.support.real_tokenizers import NAMES, load_tokenizer

GRAMMARS = {
    "GBNF, arithmetic": test_grammar.ARITHMETIC,
    "GBNF, JSON": test_grammar.JSON.replace("::= |", '::= "" |'),  # XGrammar needs the quotes.
    "GBNF, nested SQL": test_grammar.SQL,
    "Lark, one SELECT": test_lark.SELECT,
    "Lark, JSON": test_lark.JSON,
    "Lark, nested SQL with comments": test_lark.SQL,
}
WARM_UP = ['root ::= [a-z]* "z"', 'root ::= "(" root* ")" [a-z]*']


def make_compilers(tokenizer):
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer)
    compiler = xgrammar.GrammarCompiler(info, max_threads=1, cache_enabled=False)
    llguidance_tokenizer = llguidance.hf.from_tokenizer(tokenizer)

    def compile_with_xgrammar(text):
        (compiler.compile_lark if is_lark(text) else compiler.compile_grammar)(text)

    def compile_with_llguidance(text):
        grammar = llguidance.grammar_from("lark" if is_lark(text) else "gbnf", text)
        matcher = llguidance.LLMatcher(llguidance_tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(matcher.get_error())

    return {
        "lmfe-compile": lambda text: compile_grammar(text, vocabulary),
        "XGrammar": compile_with_xgrammar,
        "llguidance": compile_with_llguidance,
    }


def time_compile(compile_text, text):
    """Return the milliseconds of `compile_text(text)` in a child process, or None if it fails."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run_child():
        start_time = process_time()
        try:
            compile_text(text)
        except (CompileError, RuntimeError, ValueError):
            sender.send(None)
        else:
            sender.send(1e3 * (process_time() - start_time))

    child = context.Process(target=run_child)
    child.start()
    sender.close()
    child.join()
    return receiver.recv()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="*", type=Path, help="additional grammars")
    parser.add_argument("--tokenizer", choices=NAMES, default="llama3")
    arguments = parser.parse_args()
    grammars = GRAMMARS | {path.name: path.read_text(encoding="utf-8") for path in arguments.files}
    compilers = make_compilers(load_tokenizer(arguments.tokenizer))
    for compile_text in compilers.values():
        for text in WARM_UP:
            compile_text(text)
    gc.freeze()

    rows = []
    for name, text in grammars.items():
        runs = [
            [time_compile(compile_text, text) for _ in range(5)]
            for compile_text in compilers.values()
        ]
        rows.append(
            [name, *("refused" if None in times else f"{median(times):.1f}" for times in runs)]
        )
    print_table(["Grammar", *compilers], rows)


if __name__ == "__main__":
    main()
