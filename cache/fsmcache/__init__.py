"""A content-addressed cache of tables and vocabularies, and incremental builds that use it."""

from fsmcache.builds import Outcome, build
from fsmcache.store import Cache, Usage
from fsmcache.tables import get_or_compile
from fsmcache.vocabularies import get_vocabulary

__all__ = ["Cache", "Outcome", "Usage", "build", "get_or_compile", "get_vocabulary"]
