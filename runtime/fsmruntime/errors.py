"""The runtime's errors."""


class FsmError(Exception):
    """Base class of the runtime's errors."""


class ArtifactError(FsmError):
    """A file is not a valid artifact."""


class VocabularyError(FsmError):
    """A tokenizer cannot be read, or is not the one that a table was built for."""


class StorageError(FsmError):
    """A directory or a URL cannot be read or written."""
