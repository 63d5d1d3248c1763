# Copy to .github/workflows/. Sources and tokenizers come from [tool.lmfe-compile].
name: schemas
on: [pull_request]
permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # List lmfe-compile here, pinned to the revision that builds your artifacts.
      - run: pip install --requirement requirements.txt
      - run: lmfe-compile check --format github
      # Only if the artifacts are committed.
      - run: lmfe-compile build --check --prune --format github
