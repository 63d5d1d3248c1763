"""The logger, and the Prometheus metrics that appear on the server's `/metrics` page."""

import logging

from prometheus_client import Counter, Gauge, Histogram

logger = logging.getLogger("fsmserve")

TABLES = Counter(
    "lmfe_tables",
    "Table lookups, by the origin of the table",
    ["origin"],
)
COMPILE_SECONDS = Histogram(
    "lmfe_compile_seconds",
    "Compile time of sources that were not in the cache",
    buckets=(0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30),
)
REJECTIONS = Counter("lmfe_refusals", "Requests that were rejected", ["reason"])
OUTPUTS = Counter("lmfe_outputs", "Constrained outputs that were completed")
CLOSED_EARLY = Counter(
    "lmfe_closed_early", "Outputs whose reasoning or answer the token limit changed", ["stage"]
)
TABLE_BYTES = Gauge("lmfe_table_bytes", "Memory of the loaded tables", multiprocess_mode="livemax")
