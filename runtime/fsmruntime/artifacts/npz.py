"""Reads and writes tables as `.npz` files.

An artifact holds `metadata`, which is UTF-8 JSON, and the fields of `layout.TableArrays`, each in
the smallest signed type that holds its values. Equal tables are serialized to equal bytes.
"""

import dataclasses
import io
import json
import re
import zipfile
import zlib
from contextlib import nullcontext
from os import PathLike
from typing import IO, Final

import numpy as np

from fsmruntime.core.layout import MEMBER_NAMES, TableArrays
from fsmruntime.core.sharing import SharedClassMap, check_table_size
from fsmruntime.errors import ArtifactError
from fsmruntime.metadata import Metadata

FORMAT_NAME = "lmfe-compile"
FORMAT_VERSION = 2
_UNIX = 3  # The `create_system` of every member, so that the bytes are the same on all platforms.
_ENCRYPTED_FLAG = 1
_MAX_INFLATED_BYTES = 1 << 30

# The header that `numpy.save` writes for a C-ordered array of the allowed types. numpy's own reader
# would evaluate the header as Python, and allocate whatever shape it declares.
_NPY_HEADER = re.compile(
    rb"(?s)\x93NUMPY\x01\x00..\{'descr': '(?P<type>\|[iu]1|<i[24])', 'fortran_order': False, "
    rb"'shape': \((?P<shape>\d+,( \d+)?)\), \} *\n"
)
_CORRUPTION_ERRORS = (
    *(zipfile.BadZipFile, zlib.error),
    *(EOFError, ValueError, NotImplementedError, RecursionError),
)

_MAX_CACHED_MAPS = 16
_cached_maps: Final[dict[tuple[object, ...], SharedClassMap]] = {}


def serialize_artifact(arrays: TableArrays, start: int, metadata: Metadata) -> bytes:
    """Return the bytes of the artifact that stores `arrays`, the `start` state and `metadata`."""
    header = {"format": FORMAT_NAME, "version": FORMAT_VERSION, "start": start}
    text = json.dumps(header | dataclasses.asdict(metadata))
    fields = arrays._asdict() | {"shared_map": arrays.shared_map.classes}
    members = {MEMBER_NAMES[field]: _downcast_array(array) for field, array in fields.items()}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in {"metadata": np.frombuffer(text.encode(), np.uint8), **members}.items():
            member = io.BytesIO()
            np.save(member, array, allow_pickle=False)
            info = zipfile.ZipInfo(f"{name}.npy")
            info.create_system = _UNIX
            archive.writestr(info, member.getbuffer(), zipfile.ZIP_DEFLATED, compresslevel=3)
    return buffer.getvalue()


def _downcast_array(array: np.ndarray) -> np.ndarray:
    """Return `array` in the smallest little-endian signed type that holds its values."""
    magnitude = max(-int(array.min(initial=0)), int(array.max(initial=0)) + 1)
    return array.astype(np.min_scalar_type(-magnitude).newbyteorder("<"), order="C")


def read_artifact_arrays(
    path: str | PathLike[str] | IO[bytes],
) -> tuple[TableArrays, int, Metadata]:
    """Return the validated arrays, the start state and the metadata of the artifact at `path`."""
    # Imported here so that numba is loaded with the first table, not with the package.
    from fsmruntime.artifacts.migration import FORMAT_1_ARRAYS, convert_format_1
    from fsmruntime.artifacts.validation import check_arrays

    try:
        with (
            open(path, "rb") if isinstance(path, str | PathLike) else nullcontext(path) as file,
            zipfile.ZipFile(file) as archive,
        ):
            _check_member_sizes(archive, file.seek(0, io.SEEK_END))
            version, start, metadata = _parse_metadata(_read_array(archive, "metadata").tobytes())
            map_name, *names = (
                ("token_class", *FORMAT_1_ARRAYS) if version == 1 else MEMBER_NAMES.values()
            )
            shared_map = _read_shared_map(archive, file, map_name)
            stored = [_read_array(archive, name) for name in names]
    except _CORRUPTION_ERRORS as error:
        raise ArtifactError(f"the file is damaged, or not an artifact: {error}") from error
    except OSError as error:
        raise ArtifactError(f"cannot read the artifact: {error}") from error
    check_table_size(4 * sum(array.size for array in stored))
    stored = [array.astype(np.int32) for array in stored]
    arrays = (
        convert_format_1(shared_map, *stored) if version == 1 else TableArrays(shared_map, *stored)
    )
    check_arrays(arrays, start)
    return arrays, start, metadata


def _check_member_sizes(archive: zipfile.ZipFile, file_size: int) -> None:
    """Check the sizes and offsets that `archive` declares, before any member is read."""
    inflated_size = sum(info.file_size for info in archive.infolist())
    if inflated_size > _MAX_INFLATED_BYTES:
        raise ArtifactError(
            f"the artifact would inflate to {inflated_size:,} bytes, over the limit of 1 GiB"
        )
    for info in archive.infolist():
        if not 0 <= info.header_offset <= file_size - info.compress_size:
            raise ValueError(f"the member {info.filename!r} lies outside its {file_size:,} bytes")


def _get_member_info(archive: zipfile.ZipFile, name: str) -> zipfile.ZipInfo:
    """Return the directory entry of the array `name`, which must be stored or deflated."""
    try:
        info = archive.getinfo(f"{name}.npy")
    except KeyError:
        raise ArtifactError(f"the file is not an artifact: it has no {name!r} array") from None
    if (
        info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        or info.flag_bits & _ENCRYPTED_FLAG
    ):
        raise ArtifactError(f"the {name!r} array is encrypted, or neither stored nor deflated")
    return info


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Return the array `name`, without inflating more than the size that `archive` declares."""
    info = _get_member_info(archive, name)
    with archive.open(info) as member:
        data = member.read(info.file_size + 1)  # Reaching the end verifies the CRC.
    if len(data) != info.file_size:
        raise ValueError(
            f"the {name!r} array has {len(data):,} bytes instead of {info.file_size:,}"
        )
    header = _NPY_HEADER.match(data)
    if header is None or (header["type"] == b"|u1") != (name == "metadata"):
        raise ArtifactError(f"the {name!r} array does not have the type that the format requires")
    shape = [int(size) for size in header["shape"].split(b",") if size]
    return np.frombuffer(data, header["type"].decode(), offset=header.end()).reshape(shape)


def _read_shared_map(archive: zipfile.ZipFile, file: IO[bytes], name: str) -> SharedClassMap:
    """Return the shared class map in the array `name` of `archive`, which was opened from `file`.

    Most artifacts have the same map as an earlier one. To avoid inflating and validating it again,
    maps are cached by the bytes of `file` from this member to the next.
    """
    from fsmruntime.artifacts.validation import check_shared_map

    info = _get_member_info(archive, name)
    distances = (other.header_offset - info.header_offset for other in archive.infolist())
    file.seek(info.header_offset)
    raw_member = file.read(min((distance for distance in distances if distance > 0), default=-1))
    key = raw_member, info.compress_type, info.compress_size, info.file_size, info.CRC
    if (shared_map := _cached_maps.get(key)) is None:
        classes = _read_array(archive, name)
        check_shared_map(classes)
        if len(_cached_maps) >= _MAX_CACHED_MAPS:
            _cached_maps.clear()
        shared_map = _cached_maps[key] = SharedClassMap.from_classes(classes)
    return shared_map


def _parse_metadata(text: bytes) -> tuple[int, int, Metadata]:
    """Return the format version, the start state and the metadata in the JSON `text`."""
    from fsmruntime.artifacts.metadata_schema import decode_metadata

    # msgspec's own parser rejects lone surrogates, which a source's text may contain.
    match document := json.loads(text):
        case {"format": str(name), "version": int(version)} if name == FORMAT_NAME:
            if not 1 <= version <= FORMAT_VERSION:
                raise ArtifactError(
                    f"the artifact has format {version}, and this release reads up to "
                    f"{FORMAT_VERSION}; upgrade lmfe-compile"
                )
            return version, *decode_metadata(document)
    raise ArtifactError("the file is not an artifact: its metadata is of another format")
