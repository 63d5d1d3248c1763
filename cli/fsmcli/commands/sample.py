"""`lmfe-compile sample`"""

import json
from itertools import islice
from typing import Annotated

from typer import Option

from fsmcli import terminal
from fsmcli.flags import Json, ProjectFlags, SourceFlags, Target, Tokenizer


def sample_outputs(
    target: Target = None,
    *,
    count: Annotated[int, Option("--count", "-n", min=1, help="Number of outputs.")] = 5,
    seed: Annotated[int | None, Option(min=0, help="Equal seeds give equal outputs.")] = None,
    tokenizer: Tokenizer = None,
    as_json: Json = False,
    flags: SourceFlags,
    project_flags: ProjectFlags,
) -> None:
    """Print random valid outputs. Needs no model."""
    from fsmcli.project import Project
    from fsmcompile import inspection

    project = Project(project_flags)
    subject = project.make_subject(project.load_target(target, flags), tokenizer)
    texts = islice(inspection.sample(subject, seed), count)
    if as_json:
        print(json.dumps(list(texts), indent=2))
    else:
        for text in texts:
            terminal.print_output(text)
