"""The plugin entry points, which every vLLM and SGLang in the Python environment calls.

They do not change a server's behavior unless its operator enables lmfe-compile. The adapters
import their server, so they are imported only when they are used.
"""

import os
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

from fsmserve.settings import ARTIFACT_DIRECTORY_VARIABLE, SERVE_VARIABLE, is_serving_enabled

# The adapters use private interfaces of both servers, so each release must be tested.
SUPPORTED_RELEASES = {"vllm": "0.36", "sglang": "1.0"}
# The choices of `--grammar-backend`, and whether each serves prebuilt artifacts only.
_SGLANG_BACKENDS = {"lmfe-compile": False, "lmfe-prebuilt": True}


def register_vllm() -> None:
    """Install the vLLM hooks if serving is enabled or an artifact directory is set."""
    if is_serving_enabled() or os.environ.get(ARTIFACT_DIRECTORY_VARIABLE):
        check_release("vllm")
        from fsmserve.vllm.hooks import install_hooks

        install_hooks()


def register_sglang() -> None:
    """Add the choices in `_SGLANG_BACKENDS` to SGLang's `--grammar-backend`."""
    if is_serving_enabled():
        check_release("sglang")
    from sglang.srt.arg_groups.choices import add_grammar_backend_choices
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.constrained.base_grammar_backend import register_grammar_backend

    add_grammar_backend_choices(list(_SGLANG_BACKENDS))
    for name, prebuilt_only in _SGLANG_BACKENDS.items():
        register_grammar_backend(name, partial(_create_sglang_backend, prebuilt_only))
    register_resolution_hook("handle_grammar_backend")(_choose_sglang_backend)


def _create_sglang_backend(*arguments: Any) -> object:
    from fsmserve.sglang.backend import TableBackend

    return TableBackend(*arguments)


def _choose_sglang_backend(server_args: object, previous_hook: Callable[[object], None]) -> None:
    """Select this backend if serving is enabled, and install its hooks if it is selected."""
    from sglang.srt.arg_groups.serving_hook import declare_resolution, resolving_view

    backend_name = resolving_view(server_args).grammar_backend
    if is_serving_enabled() and backend_name not in _SGLANG_BACKENDS:
        if backend_name is not None:
            raise SystemExit(f"{SERVE_VARIABLE} is set, but the grammar backend is {backend_name}")
        declare_resolution(server_args, __name__, grammar_backend=(backend_name := "lmfe-compile"))
    if backend_name in _SGLANG_BACKENDS:
        check_release("sglang")
        from fsmserve.sglang.hooks import install_hooks

        install_hooks()
    previous_hook(server_args)


def check_release(host: str) -> None:
    """Stop the server unless the installed release of `host` is supported.

    This raises `SystemExit`, because SGLang would only log an ordinary exception.
    """
    installed, supported = version(host), SUPPORTED_RELEASES[host]
    if not installed.startswith(f"{supported}."):
        raise SystemExit(
            f"lmfe-compile supports {host} {supported}, and this is {host} {installed}; install "
            f"that release, or run without {SERVE_VARIABLE} and {ARTIFACT_DIRECTORY_VARIABLE}"
        )
