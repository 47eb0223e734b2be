"""Whether an .ncu-rep is whole. ncu_report silently reads a cut one as having fewer launches.

After the magic number come a file header and then blocks. Each header is a protobuf message behind
its length, and a block's header gives the size of the payload that follows it.
"""

from __future__ import annotations

import os
from typing import BinaryIO

MAGIC = b"NVR\0"

_KNOWN_VERSION = 7
_VERSION_FIELD, _RESULTS_FIELD, _PAYLOAD_SIZE_FIELD = 1, 2, 5
_VARINT, _BYTES = 0, 2


def declared_launches(file: BinaryIO) -> int:
    """0 for a version that is not known here. Raises ValueError if the file is not whole."""
    size, launches = file.seek(0, os.SEEK_END), 0
    file.seek(len(MAGIC))
    if _header(file, size).get(_VERSION_FIELD, _KNOWN_VERSION) != _KNOWN_VERSION:
        return 0
    while file.tell() < size:
        block = _header(file, size)
        launches += block.get(_RESULTS_FIELD, 0)
        file.seek(min(size, block.get(_PAYLOAD_SIZE_FIELD, 0)), os.SEEK_CUR)
    if file.tell() != size:
        raise ValueError
    return launches


def _header(file: BinaryIO, size: int) -> dict[int, int]:
    """Its integer fields."""
    length = int.from_bytes(file.read(4), "little")
    end, fields = file.tell() + length, {}
    if not length or end > size:
        raise ValueError
    while file.tell() < end:
        number, kind = divmod(_varint(file), 8)
        if kind == _VARINT:
            fields[number] = _varint(file)
        elif kind == _BYTES:
            file.seek(min(size, _varint(file)), os.SEEK_CUR)
        else:
            raise ValueError
    if file.tell() != end:
        raise ValueError
    return fields


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError
