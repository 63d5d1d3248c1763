"""The incremental memory accounting of tables, compared with a count from scratch."""

import random

from fsmcompile import compile_json_schema, compile_regex
from fsmruntime.core.device_layout import build_shared_map_buffer, build_table_buffer
from fsmruntime.core.packed import count_shared_bytes
from fsmruntime.serving import ServedTable
from fsmserve.memory import MemoryTracker


def count_total_bytes(tables):
    packed = [served.table.packed for served in tables]
    host_bytes = sum(
        served.table.own_nbytes + len(served.artifact) for served in tables
    ) + count_shared_bytes(packed)
    shared_maps = {table.shared_map for table in packed}
    device_buffers = [*map(build_table_buffer, packed), *map(build_shared_map_buffer, shared_maps)]
    return max(host_bytes, sum(buffer.nbytes for buffer in device_buffers))


def test_a_shared_buffer_is_counted_once_until_its_last_table_is_freed(vocabulary):
    rng, tracker, live_tables = random.Random(0), MemoryTracker(), []
    for number in range(40):
        if number % 3:
            table = compile_json_schema({"type": "string", "maxLength": number}, vocabulary)
        else:
            table = compile_regex(f"[a-{rng.choice('xyz')}]+{number}", vocabulary)
        live_tables.append(ServedTable.from_artifact(table, table.to_bytes()))
        assert tracker.compute_nbytes_with(live_tables[-1]) == count_total_bytes(live_tables)
        tracker.add_table(live_tables[-1])
        live_tables = rng.sample(
            live_tables, len(live_tables) - rng.choice([0, 0, 0, 1, len(live_tables) // 2])
        )
    assert count_total_bytes(live_tables) < sum(served.nbytes for served in live_tables)
