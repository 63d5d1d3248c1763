"""A common interface to the engines, which uses each one's fastest calls for a single sequence.

An engine is constructed from a tokenizer and a bitmask row. `compile(schema)` raises an exception
if the engine refuses the schema. `start_sequence(compiled)` returns two functions:
`run_step(token)` fills the row and then advances, and `can_stop()` returns whether the output is
complete. An engine that can save a compiled schema has `save(compiled, path)` and `load(path)`. An
engine that supports structural tags has `compile_tag(tag)`.
"""

import json

from fsmruntime import Vocabulary


def _has_bit(row, token):
    return bool(row[token >> 5] >> (token & 31) & 1)


def _get_text_tokens(vocabulary):
    return {token: text for token, text in enumerate(vocabulary) if text}


class LmfeCompile:
    package = "lmfe-compile"
    extra_properties, property_order = True, "required"

    def __init__(self, tokenizer, row):
        import fsmcompile
        import fsmruntime

        vocabulary = Vocabulary.from_tokenizer(tokenizer)
        options = fsmcompile.Options(
            extra_properties=self.extra_properties,
            property_order=self.property_order,
            nullable=False,
        )
        self.compile = lambda schema: fsmcompile.compile_json_schema(schema, vocabulary, options)
        self.compile_tag = lambda tag: fsmcompile.compile_structural_tag(tag, vocabulary)
        self.save, self.load = fsmruntime.Table.save, fsmruntime.load
        self.row, self.stop_token = row, vocabulary.stop_tokens[0]

    def start_sequence(self, table):
        fill, advance, row, state = table.fill_bitmask, table.advance, self.row, table.start

        def run_step(token):
            nonlocal state
            fill(state, row)
            state = advance(state, token)

        def can_stop():
            fill(state, row)
            return _has_bit(row, self.stop_token)

        return run_step, can_stop


class LmfeCompileAnyOrder(LmfeCompile):
    property_order = "any"


class LmfeCompileDefault(LmfeCompile):
    extra_properties = False


class GlrMask:
    package = "glrmask"

    def __init__(self, tokenizer, row):
        import glrmask

        vocab = glrmask.Vocab.from_id_to_bytes(
            _get_text_tokens(Vocabulary.from_tokenizer(tokenizer))
        )
        self.compile = lambda schema: glrmask.Grammar.from_json_schema(schema).compile(vocab)
        self.save = lambda constraint, path: path.write_bytes(constraint.save())
        self.load = lambda path: glrmask.Constraint.load(path.read_bytes(), vocab)
        self.row = row

    def start_sequence(self, constraint):
        state, row = constraint.start(), self.row
        fill, commit = state.fill_mask, state.commit_token

        def run_step(token):
            fill(row)
            commit(token)

        return run_step, state.is_accepting


class LlGuidance:
    package = "llguidance"

    def __init__(self, tokenizer, row):
        import llguidance.hf

        self.tokenizer, self.row = llguidance.hf.from_tokenizer(tokenizer), row
        self.matcher = llguidance.LLMatcher

    def compile(self, schema):
        grammar = self.matcher.grammar_from_json_schema(json.dumps(schema))
        matcher = self.matcher(self.tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher

    def start_sequence(self, compiled):
        matcher, address, size = compiled.deep_copy(), self.row.ctypes.data, self.row.nbytes
        fill, consume = matcher.unsafe_compute_mask_ptr, matcher.consume_token

        def run_step(token):
            fill(address, size)
            consume(token)

        return run_step, matcher.is_accepting


class XGrammar:
    package = "xgrammar"

    def __init__(self, tokenizer, row):
        import torch
        import xgrammar

        info = xgrammar.TokenizerInfo.from_huggingface(tokenizer)
        compiler = xgrammar.GrammarCompiler(info, max_threads=1, cache_enabled=False)
        self.compile = lambda schema: compiler.compile_json_schema(
            json.dumps(schema), strict_mode=False
        )
        self.compile_tag = lambda tag: compiler.compile_structural_tag(json.dumps(tag))
        self.matcher, self.stop_token = xgrammar.GrammarMatcher, tokenizer.eos_token_id
        self.rows = torch.from_numpy(row)[None]

    def start_sequence(self, compiled):
        matcher, rows = self.matcher(compiled), self.rows
        fill, accept = matcher.fill_next_token_bitmask, matcher.accept_token

        def run_step(token):
            fill(rows)
            accept(token)

        return run_step, lambda: accept(self.stop_token)


class Outlines:
    package = "outlines-core"

    def __init__(self, tokenizer, row):
        import outlines_core
        from outlines_core.json_schema import build_regex_from_schema

        ids = {}
        for token, text in _get_text_tokens(Vocabulary.from_tokenizer(tokenizer)).items():
            ids.setdefault(text, []).append(token)
        vocabulary = outlines_core.Vocabulary(tokenizer.eos_token_id, ids)
        self.compile = lambda schema: outlines_core.Index(
            build_regex_from_schema(json.dumps(schema)), vocabulary
        )
        self.guide, self.row = outlines_core.Guide, row

    def start_sequence(self, index):
        guide, address, size = self.guide(index, 0), self.row.ctypes.data, self.row.size
        fill, advance = guide.write_mask_into, guide.advance

        def run_step(token):
            fill(address, size, 4)
            try:  # noqa: SIM105, a context manager would be timed
                advance(token, False)
            except ValueError:
                pass

        return run_step, guide.is_finished


ENGINES = {
    "ours": LmfeCompile,
    "ours-default": LmfeCompileDefault,
    "ours-any-order": LmfeCompileAnyOrder,
    "glrmask": GlrMask,
    "llguidance": LlGuidance,
    "xgrammar": XGrammar,
    "outlines": Outlines,
}
PEERS = [name for name, engine in ENGINES.items() if not issubclass(engine, LmfeCompile)]
