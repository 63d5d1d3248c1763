"""The `.npz` format: writing, reading, validation, migration and storage."""

from importlib import import_module


def prepare_loading() -> None:
    """Load the kernels that validate and pack an artifact, as the first `load` otherwise would."""
    import_module("fsmruntime.artifacts.validation")
    import_module("fsmruntime.table").load_kernels()
