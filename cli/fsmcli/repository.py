"""Find sources by their conventional paths, in a git repository that configures no sources."""

import os
import re
import subprocess

from fsmcompile import CompileError
from fsmruntime.manifest import MANIFEST_FILE_NAME

# Must equal the `files` pattern in .pre-commit-hooks.yaml.
SOURCE_PATH_PATTERN = r"(^|/)schemas/.*\.(json|ya?ml)$|\.schema\.(json|ya?ml)$|\.(regex|gbnf|lark)$"


def list_tracked_sources() -> list[str]:
    """Return the tracked files under the working directory that match `SOURCE_PATH_PATTERN`.

    As in a source directory, a path with a component that starts with "." or "_" is skipped.
    """
    try:
        listing = subprocess.run(["git", "ls-files", "-z"], capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        raise CompileError(
            "`git ls-files` failed in the working directory",
            remedy="list sources in [tool.lmfe-compile]",
        ) from None
    return [
        path
        for path in os.fsdecode(listing).split("\0")
        if re.search(SOURCE_PATH_PATTERN, path) and os.path.isfile(path)
        if not re.search(r"(^|/)[._]", path) and os.path.basename(path) != MANIFEST_FILE_NAME
    ]
