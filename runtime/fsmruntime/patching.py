"""Monkey-patching for hosts that have no public hook for what an integration needs."""

from collections.abc import Callable
from functools import wraps
from pkgutil import resolve_name
from typing import Any


def wrap_method(class_path: str, method_name: str, hook: Callable[..., Any]) -> None:
    """Replace a method by one that calls `hook(original, self, *args, **kwargs)`.

    `class_path` has the form `module:Class`, and `original` is the replaced method. If the class or
    the method does not exist, `SystemExit` stops the server.
    """
    try:
        cls = resolve_name(class_path)
        original = getattr(cls, method_name)
    except (ImportError, AttributeError) as error:
        raise SystemExit(
            f"lmfe-compile does not support this build of the server: cannot wrap "
            f"{class_path}.{method_name}: {error}"
        ) from error

    @wraps(original)
    def call_hook(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(cls, method_name, call_hook)
