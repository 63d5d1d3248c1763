"""`lmfe-compile generate`"""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from fsmcli import terminal
from fsmcli.flags import ProjectFlags, SourceFlags, Target, decode_argument

if TYPE_CHECKING:
    from fsmruntime.transformers import Generation


def generate_output(
    target: Target = None,
    *,
    model: Annotated[
        str, Option("--model", "-m", metavar="NAME", help="A Hub name or a directory.")
    ],
    prompt: Annotated[str, Option("--prompt", "-p", metavar="TEXT", help="The user's message.")],
    max_tokens: Annotated[
        int, Option(metavar="N", min=1, help="Maximum number of tokens to generate.")
    ] = 512,
    on_token_limit: Annotated[
        Literal["truncate", "complete"],
        Option(help="At --max-tokens, truncate the output and exit with 1, or close it early."),
    ] = "truncate",
    temperature: Annotated[float, Option(min=0, help="The sampling temperature; 0 is greedy.")] = 0,
    seed: Annotated[int | None, Option(min=0, max=2**63, help="The seed for sampling.")] = None,
    raw: Annotated[bool, Option("--raw", help="Do not apply the chat template.")] = False,
    device: Annotated[str, Option(help="A torch device.")] = "cpu",
    trace: Annotated[
        bool, Option("--trace", help="Show where the mask overrode the model's first choice.")
    ] = False,
    drafts: Annotated[
        bool, Option(help="Save forward passes by drafting keys and punctuation.")
    ] = True,
    flags: SourceFlags,
    project_flags: ProjectFlags,
) -> None:
    """Run a model, constrained by an artifact or a source."""
    from fsmcli.project import Project
    from fsmruntime import Table

    if find_spec("torch") is None:
        terminal.exit_with_error("generate needs torch; install lmfe-compile[torch]")
    if not prompt:
        terminal.exit_with_error("the prompt is empty")
    prompt = decode_argument(prompt)
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        terminal.exit_with_error("the prompt is not text in the terminal's encoding")
    project = Project(project_flags)
    loaded_target = project.load_target(target, flags)
    table = (
        loaded_target
        if isinstance(loaded_target, Table)
        else project.make_subject(loaded_target, model).table
    )
    table.check_vocabulary(project.load_vocabulary(model))

    import torch

    from fsmruntime import transformers as host

    language_model, tokenizer = _load_model(model, device)
    if seed is not None:
        torch.manual_seed(seed)
    is_chat = tokenizer.chat_template and not raw
    prompts = [[{"role": "user", "content": prompt}] if is_chat else prompt]
    sampling_arguments: dict[str, Any] = {"temperature": temperature} if temperature else {}
    try:
        [generation] = host.generate(
            language_model,
            tokenizer,
            table,
            prompts,
            max_new_tokens=max_tokens,
            on_token_limit=on_token_limit,
            trace=trace,
            drafts=drafts,
            do_sample=bool(temperature),
            **sampling_arguments,
        )
    except IndexError as error:  # A position exceeded the model's position embeddings.
        terminal.exit_with_error(
            f"the prompt and the output may exceed the model's context: {error}"
        )
    except RuntimeError as error:  # torch ran out of memory, or the logits overflowed.
        terminal.exit_with_error(f"the model failed on {device}: {' '.join(str(error).split())}")
    if trace:
        _print_trace(generation, tokenizer)
    terminal.print_output(generation.text)
    if generation.closed_early:
        terminal.print_stderr_line(
            ("note: ", "bold"), f"the output was closed to fit {max_tokens} tokens"
        )
    if not generation.complete:
        terminal.print_stderr_line(
            ("error: ", "bold red"),
            f"the output was cut off at {len(generation.tokens)} tokens; raise --max-tokens, or "
            "pass --on-token-limit complete to close it early",
        )
        raise SystemExit(terminal.EXIT_FINDINGS)


def _load_model(name: str, device: str) -> tuple[Any, Any]:
    """Load the model `name`, which may end in `@revision`, onto `device`, and its tokenizer."""
    import transformers

    from fsmruntime.tokenizer import split_revision

    path, revision = split_revision(name)
    load_arguments: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        config = transformers.AutoConfig.from_pretrained(path, **load_arguments)
        loader: Any = transformers.AutoModelForCausalLM
        if config.is_encoder_decoder:
            loader = transformers.AutoModelForSeq2SeqLM
        dtype = "float32" if device == "cpu" else "auto"
        model = loader.from_pretrained(path, dtype=dtype, **load_arguments).to(device)
        return model, transformers.AutoTokenizer.from_pretrained(path, **load_arguments)
    # torch raises AssertionError for a device type that it was built without.
    except (OSError, ValueError, RuntimeError, AssertionError) as error:
        terminal.exit_with_error(
            f"cannot load the model {name!r} on {device}: {' '.join(str(error).split())}"
        )


def _print_trace(generation: "Generation", tokenizer: Any) -> None:
    def format_token(token: int) -> str:
        return repr(tokenizer.decode([token]))

    rows: list[list[terminal.Span]] = [
        [(heading, "dim") for heading in ("step", "allowed", "token", "first choice")]
    ]
    for position, step in enumerate(generation.trace):
        first_choice = format_token(step.first_choice) if step.overridden else ""
        allowed = f"{step.allowed_probability:.1%}"
        rows.append([str(position), allowed, format_token(step.token), (first_choice, "yellow")])
    terminal.print_table(rows, right_aligned=(0, 1), stderr=True)
    override_count = sum(step.overridden for step in generation.trace)
    terminal.print_stderr_line(
        f"The mask overrode {override_count} of {len(generation.trace)} first choices."
    )
