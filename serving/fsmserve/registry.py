"""An asynchronous in-memory cache of tables, keyed by source.

A lookup never blocks its caller. A table that is in memory is returned at once. Parsing a source,
loading an artifact and waiting for a compiler process all happen on the registry's thread pool.

A source is resolved through three keys:

1. Its raw key identifies its exact text, and is cheap to compute on the caller's thread.
2. Its canonical digest is the same for equivalent texts, and requires parsing the source.
3. Its table key is the checksum of the matching prebuilt artifact, or else the canonical digest.
"""

import io
import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from weakref import WeakValueDictionary

from cachetools import LRUCache, TTLCache

from fsmcompile import CompileError
from fsmcompile.schema.parse.document import make_nesting_error
from fsmruntime import FsmError, Table, Vocabulary, load
from fsmruntime.artifacts import prepare_loading
from fsmruntime.core.layout import MAX_WORDS
from fsmruntime.metadata import compute_source_digest
from fsmruntime.serving import ServedTable
from fsmserve import metrics
from fsmserve.errors import RequestRejectedError
from fsmserve.memory import MemoryTracker
from fsmserve.metrics import logger
from fsmserve.prebuilt import PrebuiltArtifact, PrebuiltIndex
from fsmserve.reasoning import ReasoningMarkers, exclude_marker_tokens
from fsmserve.settings import ServerSettings
from fsmserve.sources import RequestSource
from fsmserve.workers import WorkerPool, convert_compile_error

# Each pending source has its own thread, so a lookup never waits for another source's compile.
_MAX_PENDING_SOURCES = 256
_MAX_MEMO_ENTRIES = 4096
# A rejection is cached for this long, so that a client's retries do not occupy a worker.
_REJECTION_TTL_SECONDS = 60
_LOGGED_NARROWING_KINDS = ("misspelt", "unenforced")

_RawSourceKey = tuple[str, str, bool]  # (kind, digest of the text, is_compact)


class TableRegistry:
    """The loaded tables of one model.

    Args:
        vocabulary: the tokenizer's vocabulary.
        logit_count: the number of the model's logits.
        markers: the markers of the server's reasoning parser, which are excluded from answers.
        max_state_words: the largest state, in words, that the server's mask kernels support.

    Attributes:
        vocabulary: the tokens that the model can generate.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        logit_count: int,
        settings: ServerSettings,
        markers: ReasoningMarkers | None = None,
        max_state_words: int = MAX_WORDS,
    ) -> None:
        prepare_loading()  # Compiling kernels later would stall the running requests.
        self._markers, self._max_state_words = markers, max_state_words
        self.vocabulary, self._settings = truncate_vocabulary(vocabulary, logit_count), settings
        location = settings.artifacts
        self._prebuilt = PrebuiltIndex(location, vocabulary, self.vocabulary) if location else None
        self._workers = WorkerPool(self.vocabulary, settings)
        if not settings.prebuilt_only:
            self._workers.start_workers()
        self._executor = ThreadPoolExecutor(_MAX_PENDING_SOURCES, "lmfe-registry")

        self._lock = threading.RLock()  # guards all attributes below
        self._canonical_digests = LRUCache[_RawSourceKey, str](_MAX_MEMO_ENTRIES)
        self._pending: dict[_RawSourceKey, Future[ServedTable]] = {}
        # The following mappings are indexed by table key.
        self._key_locks = WeakValueDictionary[str, threading.Lock]()
        self._rejections: TTLCache[str, RequestRejectedError] = TTLCache(
            _MAX_MEMO_ENTRIES, _REJECTION_TTL_SECONDS
        )
        self._loaded = WeakValueDictionary[str, ServedTable]()  # held by `_lru` or by a request
        self._lru = OrderedDict[str, ServedTable]()  # most recently used last
        self._memory = MemoryTracker()  # counts the tables in `_loaded`

    def request_table(self, source: RequestSource) -> Future[ServedTable]:
        """Return a future for the table of `source`, or for a `RequestRejectedError`.

        Requests for the same source share the future, so callers must not cancel it.
        """
        future = Future[ServedTable]()
        if len(source.text) > (max_length := self._settings.source_size):
            message = (
                f"the source has {len(source.text):,} characters, over this server's limit of "
                f"{max_length:,} (source-size)"
            )
            future.set_exception(RequestRejectedError("limit", message))
            return future
        raw_key = source.kind, compute_source_digest(source.text), source.is_compact
        with self._lock:
            digest = self._canonical_digests.get(raw_key)
            is_current = digest and (self._prebuilt is None or self._prebuilt.is_fresh)
            if (
                digest
                and is_current
                and (served := self._get_loaded_table(self._resolve_table_key(digest)[0]))
            ):
                _count_table_origin(source, "memory")
                future.set_result(served)
            elif raw_key in self._pending:
                _count_table_origin(source, "shared")
                future = self._pending[raw_key]
            elif len(self._pending) < _MAX_PENDING_SOURCES:
                future = self._pending[raw_key] = self._executor.submit(
                    self._resolve_source, source, raw_key
                )
            else:
                message = "too many sources are waiting to be compiled; try again"
                future.set_exception(RequestRejectedError("busy", message))
        return future

    def close(self) -> None:
        self._executor.shutdown()
        self._workers.close()

    def _resolve_table_key(self, digest: str) -> tuple[str, PrebuiltArtifact | None]:
        """Return the table key for the canonical `digest`, and its prebuilt artifact if any."""
        artifact = self._prebuilt.find_artifact(digest) if self._prebuilt else None
        return artifact.entry.sha256 if artifact else digest, artifact

    def _get_loaded_table(self, key: str) -> ServedTable | None:
        """Return the table under `key` if it is in memory, and mark it as recently used."""
        if served := self._loaded.get(key):
            self._lru[key] = served
            self._lru.move_to_end(key)
        return served

    def _resolve_source(self, source: RequestSource, raw_key: _RawSourceKey) -> ServedTable:
        """Return the table of `source`, loading or compiling it. This runs on the thread pool."""
        try:
            digest = source.compute_canonical_digest()
            if self._prebuilt:
                self._prebuilt.refresh_manifest()
            key, artifact = self._resolve_table_key(digest)
            with self._lock:
                self._canonical_digests[raw_key] = digest
                key_lock = self._key_locks.setdefault(key, threading.Lock())
            with key_lock:  # Another thread may be loading an equivalent source.
                with self._lock:
                    served = self._get_loaded_table(key)
                if served:
                    _count_table_origin(source, "memory")
                    return served
                served = (
                    self._load_prebuilt(artifact)
                    if artifact
                    else self._compile_source(source, digest)
                )
                self._insert_table(key, served)
                return served
        except CompileError as error:
            raise convert_compile_error(error) from None
        except RecursionError:
            raise convert_compile_error(make_nesting_error()) from None
        finally:
            with self._lock:
                del self._pending[raw_key]

    def _load_prebuilt(self, artifact: PrebuiltArtifact) -> ServedTable:
        assert self._prebuilt is not None
        try:
            table = self._prebuilt.load_table(artifact)
        except FsmError as error:
            # The error contains the operator's paths, so it is not sent to the client.
            logger.warning("%s", error)
            raise RequestRejectedError(
                "failure", f"the artifact {artifact.name} cannot be read"
            ) from None
        logger.info("loaded the artifact %s", artifact.name)
        metrics.TABLES.labels("prebuilt").inc()
        return self._prepare_answer_table(table)

    def _compile_source(self, source: RequestSource, digest: str) -> ServedTable:
        """Have a worker compile `source`, unless it may not be compiled or recently failed."""
        if source.kind == "artifact":
            raise RequestRejectedError(
                "not_prebuilt", f"this server has no artifact {source.text!r:.200}"
            )
        if self._settings.prebuilt_only and source.kind != "reasoning":
            logger.debug("no artifact for the %s %s", source.kind, source.text)
            message = f"this server has no artifact for that {source.kind}, and compiles none"
            raise RequestRejectedError("not_prebuilt", message)
        with self._lock:
            if cached_rejection := self._rejections.get(digest):
                raise RequestRejectedError(cached_rejection.reason, cached_rejection.message)
        try:
            artifact, seconds = self._workers.compile_source(source)
        except RequestRejectedError as rejection:
            with self._lock:
                self._rejections[digest] = RequestRejectedError(rejection.reason, rejection.message)
            raise
        table = load(io.BytesIO(artifact))
        is_answer = source.kind != "reasoning"
        served = (
            self._prepare_answer_table(table, artifact)
            if is_answer
            else ServedTable.from_artifact(table, artifact)
        )
        _count_table_origin(source, "cache" if seconds is None else "compiler")
        if seconds is not None:
            metrics.COMPILE_SECONDS.observe(seconds)
            name = f"{source.kind} {digest[:12]}"
            logger.info("compiled %s in %.3f s: %d bytes", name, seconds, served.nbytes)
            for narrowing in served.table.metadata.source.narrowings:
                if narrowing.kind in _LOGGED_NARROWING_KINDS:
                    logger.warning("in %s: %.300r", name, str(narrowing))
        return served

    def _prepare_answer_table(self, table: Table, artifact: bytes | None = None) -> ServedTable:
        """Check the state size of `table`, and exclude the reasoning markers from it.

        `artifact` is the serialized `table`, if the caller has it.
        """
        if table.state_words > self._max_state_words:
            raise RequestRejectedError(
                "limit",
                f"the table's states take {table.state_words:,} words, over this server's limit "
                f"of {self._max_state_words:,}; use fewer optional keys or less recursion",
            )
        answer_table = exclude_marker_tokens(table, self._markers) if self._markers else table
        return ServedTable.from_artifact(
            answer_table,
            artifact if artifact and answer_table is table else answer_table.to_bytes(),
        )

    def _insert_table(self, key: str, served: ServedTable) -> None:
        """Add `served` under `key`, and evict the least recently used tables until it fits.

        An evicted table stays in memory, and is counted, while a running request references it.
        """
        max_bytes = self._settings.table_memory
        if served.nbytes > max_bytes:
            limit = f"this server's limit of {max_bytes:,} (table-memory)"
            raise RequestRejectedError(
                "limit", f"the table takes {served.nbytes:,} bytes, over {limit}"
            )
        with self._lock:
            while (total_bytes := self._memory.compute_nbytes_with(served)) > max_bytes:
                if not self._lru:
                    message = "running requests hold all the memory for tables; try again"
                    raise RequestRejectedError("busy", message)
                self._lru.popitem(last=False)
            self._loaded[key] = self._lru[key] = served
            self._memory.add_table(served)
            metrics.TABLE_BYTES.set(total_bytes)


def _count_table_origin(source: RequestSource, origin: str) -> None:
    if source.kind != "reasoning":
        metrics.TABLES.labels(origin).inc()


def truncate_vocabulary(vocabulary: Vocabulary, logit_count: int) -> Vocabulary:
    """Return `vocabulary` limited to the first `logit_count` tokens, which have logits."""
    if len(vocabulary) <= logit_count:
        return vocabulary
    return Vocabulary(
        list(vocabulary)[:logit_count],
        [token for token in vocabulary.stop_tokens if token < logit_count],
        special_tokens={
            name: token for name, token in vocabulary.special_tokens.items() if token < logit_count
        },
        name=vocabulary.name,
    )
