# The hooks run at every commit: a change to any module may change a model, and pre-commit names
# no file that was deleted.
- &check
  id: lmfe-compile-check
  name: lmfe-compile check
  description: Report the problems of the project's schemas, models, regexes and grammars.
  entry: lmfe-compile check --all
  language: python
  additional_dependencies: [".[pydantic]"]
  files: '(^|/)schemas/.*\.(json|ya?ml)$|\.schema\.(json|ya?ml)$|\.(regex|gbnf|lark)$'
  always_run: true
  require_serial: true

- &build-check
  id: lmfe-compile-build-check
  name: lmfe-compile build --check
  description: Fail if an artifact of [tool.lmfe-compile] is stale, or has lost its source.
  entry: lmfe-compile build --check --prune
  language: python
  additional_dependencies: [".[pydantic]"]
  pass_filenames: false
  always_run: true

# These run the project's own lmfe-compile, which can import whatever the project's models do.
- <<: *check
  id: lmfe-compile-check-system
  language: system
  additional_dependencies: []

- <<: *build-check
  id: lmfe-compile-build-check-system
  language: system
  additional_dependencies: []
