"""Arrays of records with named integer fields, for use in kernels.

A kernel reads a field as `records[index].field`, and Python reads a column as `records["field"]`.
NumPy is slow at concatenating and fancy-indexing such arrays, so a table that needs those
operations remains a two-dimensional array with named column constants.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

RecordArray = NDArray[np.void]
# One element of a `RecordArray`. It is a reference: assigning a field modifies the array.
Record = Any


def make_record_type(field_type: type[np.integer], *field_names: str) -> np.dtype[np.void]:
    """Return a structured dtype with one field of `field_type` for each of `field_names`."""
    return np.dtype([(name, field_type) for name in field_names], align=True)


def count_fields(record_type: np.dtype[np.void]) -> int:
    return len(record_type.names or ())


def view_as_records(values: NDArray[np.integer], record_type: np.dtype[np.void]) -> RecordArray:
    """Return the contiguous array `values` as an array of `record_type`, without copying it."""
    return np.ndarray(values.nbytes // record_type.itemsize, record_type, values)
