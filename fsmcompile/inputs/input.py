"""`Input`: a source that has been read, with every setting that affects its compilation."""

import json
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fsmcompile.errors import CompileError
from fsmcompile.inputs.content import Content, Kind, has_constraints
from fsmcompile.inputs.definitions import find_definition_position
from fsmcompile.inputs.files import Document
from fsmcompile.inputs.findings import Finding, Severity, SourcePosition
from fsmcompile.inputs.json_text import get_line_and_column
from fsmcompile.inputs.references import References
from fsmcompile.options import Options
from fsmcompile.schema.parse.subschemas import read_subschemas
from fsmcompile.schema.report import Report
from fsmruntime import Narrowing, Table, Vocabulary

if TYPE_CHECKING:
    from fsmcompile.automaton import Automaton


@dataclass(frozen=True)
class Delimiters:
    """The arguments of `fsmcompile.wrap`."""

    free_until: str | None = None
    prefix: str = ""
    suffix: str = ""


@dataclass(frozen=True)
class Input:
    """A parsed source, its referenced files and its compiler options.

    Attributes:
        document: the text that `content` was read from. The text is empty for a Python value.
        is_model: whether `content` is the schema of a Python type.
        is_imported: whether the source was imported, in which case `document.label` is its
            `module:name`.
    """

    content: Content
    document: Document
    options: Options = field(default_factory=Options)
    delimiters: Delimiters = field(default_factory=Delimiters)
    references: References = field(default_factory=References)
    is_model: bool = False
    is_imported: bool = False

    @property
    def kind(self) -> Kind:
        return self.content.kind

    @property
    def may_name_special_tokens(self) -> bool:
        """Whether the compiled table can depend on the names of a vocabulary's special tokens."""
        return self.kind in (Kind.TAG, Kind.GRAMMAR) or self.delimiters != Delimiters()

    def serialize_sources(self) -> tuple[str, str]:
        """Return the source as a JSON string, and the documents that it references as another.

        The result does not depend on the paths or the formatting of the files.
        """
        documents = self.references.documents.values()
        referenced = [
            document.value if isinstance(document, Document) else None for document in documents
        ]
        return json.dumps([self.kind, self.content.value]), json.dumps(referenced)

    def build_automaton(self, vocabulary: Vocabulary | None = None) -> "Automaton":
        """Compile the source and its delimiters to a byte automaton.

        Text that is the name of a special token of `vocabulary` denotes that token.
        """
        import fsmcompile

        value, options = self.content.value, self.options
        match self.kind:
            case Kind.REGEX:
                body = fsmcompile.regex_automaton(value, options)
            case Kind.GRAMMAR:
                body = fsmcompile.grammar_automaton(value, options, vocabulary=vocabulary)
            case Kind.TAG:
                text = json.dumps(value)
                body = fsmcompile.structural_tag_automaton(text, options, vocabulary=vocabulary)
            case Kind.SCHEMA:
                registry, uri = self.references.make_registry(), self.references.base_uri
                text = json.dumps(value)
                body = fsmcompile.schema_automaton(text, options, registry=registry, base_uri=uri)
        special_tokens = {} if vocabulary is None else vocabulary.special_tokens
        return fsmcompile.wrap(body, special_tokens=special_tokens, **vars(self.delimiters))

    def compile_table(self, vocabulary: Vocabulary) -> Table:
        """Compile the source to a token table for `vocabulary`."""
        from fsmcompile.automaton import compile_to_table

        return compile_to_table(lambda: self.build_automaton(vocabulary), vocabulary)

    def make_error_findings(self, error: CompileError) -> list[Finding]:
        """Return the findings for `error`, which compiling raised, and for misspelt keywords."""
        findings = [
            Finding.from_error(problem, self._get_error_position(problem))
            for problem in (error, *error.others)
        ]
        if self.kind is not Kind.SCHEMA:
            return findings
        report, references = Report(), self.references
        try:
            read_subschemas(
                self.content.value, references.make_registry(), references.base_uri, report
            )
        except CompileError:
            return findings
        return findings + [
            self.make_finding(narrowing)
            for narrowing in report.narrowings
            if narrowing.kind == "misspelt"
        ]

    def find_warnings(self) -> list[Finding]:
        """Return a warning if the schema has more than annotations but still allows any JSON."""
        schema = self.content.value
        if self.kind is not Kind.SCHEMA or not isinstance(schema, dict) or has_constraints(schema):
            return []
        if self.is_model or schema.keys() <= {"$schema", "title", "description"}:
            return []
        cause, remedy = "no keyword constrains it, so it allows any JSON", 'give it a "type"'
        if key := next((key for key in ("$defs", "definitions") if key in schema), None):
            remedy = f"to compile its definitions, end the source in #/{key}/*"
        return [Finding(self.get_position(None), "ignored", cause, remedy, "warning")]

    def make_finding(self, narrowing: Narrowing, severity: Severity = "error") -> Finding:
        """Return the finding for `narrowing`, with its source position and a remedy."""
        remedy = _REMEDIES.get(narrowing.kind) or (
            narrowing.option and f"change {narrowing.option}"
        )
        if narrowing.option == "max_states":
            remedy = "simplify the schema, or raise max_states"
        return Finding(
            self.get_position(narrowing.pointer), narrowing.kind, narrowing.detail, remedy, severity
        )

    def get_position(self, pointer: str | None) -> SourcePosition:
        """Return the source position of `pointer`, which is a subschema's pointer or a rule name.

        If `pointer` is None, return the position of the source as a whole.
        """
        document, content, targets = self.document, self.content, self.references.targets
        if self.is_imported:
            return find_definition_position(document.label, pointer)
        if pointer is None or not self.kind.is_json:
            if content.pointer:
                return document.get_position(content.pointer)
            return SourcePosition(
                document.label, None if pointer is None else self._find_rule_line(pointer)
            )
        # The compiler identifies a subschema in another file by the `$ref` value that leads into
        # that file, followed by a pointer relative to the reference's target.
        if matching_references := [
            prefix for prefix in targets if f"{pointer}/".startswith(f"{prefix}/")
        ]:
            target_document, target_pointer = targets[
                reference := max(matching_references, key=len)
            ]
            return target_document.get_position(target_pointer + pointer.removeprefix(reference))
        return document.get_position(content.to_document_pointer(pointer))

    def _find_rule_line(self, name: str) -> int:
        """Return the line that defines the GBNF or Lark rule `name`, or 1 if there is none."""
        text = self.content.value
        rule = re.search(rf"(?m)^[ \t]*[?!]*{re.escape(name)}(\.-?\d+)?\s*:", text)
        return get_line_and_column(text, rule.start() if rule else 0)[0]

    def _get_error_position(self, error: CompileError) -> SourcePosition:
        if error.pointer is not None or self.is_imported or self.content.pointer:
            return self.get_position(error.pointer)
        line, column = error.line, error.column
        if self.kind is Kind.REGEX and column is not None:
            line, column = get_line_and_column(self.content.value, column - 1)
        return SourcePosition(self.document.label, line, column)


_REMEDIES = {
    "misspelt": "correct the keyword; a misspelt keyword is not enforced",
    "ignored": "remove it, or check it after generation",
    "validator": "express the validator's constraint in the type, or handle ValidationError",
    "sequence": "declare keys in the order that the model writes, or use fewer conditions",
    "closed": 'state "additionalProperties", or set extra_properties',
}
