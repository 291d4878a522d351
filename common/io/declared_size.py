"""Comparing the size that a header declares with the data in its file, before a library allocates that size."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from common.base.errors import InputError

MAX_DEFLATE_RATIO = 1032
# Up to this size, a library can allocate the array and then report the missing data itself.
SMALL_ARRAY_BYTES = 1 << 26
BLOCK_BYTES = 1 << 20


def check_declared_size(path: Path, declared_bytes: int, available_bytes: int) -> None:
    """Raise `InputError`, naming `path`, if `declared_bytes` exceeds `available_bytes`."""
    if declared_bytes > available_bytes:
        raise InputError(
            f"{path}: is truncated or corrupt. Its header declares {declared_bytes:,} bytes, but the file holds "
            f"at most {max(available_bytes, 0):,}. Copy or export it again"
        )


def check_gzip_size(path: Path, declared_bytes: int, data_file: Path, offset: int = 0) -> None:
    """Check that the gzip stream at `offset` of `data_file` holds the `declared_bytes` of the header `path`."""
    compressed_bytes = data_file.stat().st_size - offset
    check_declared_size(path, declared_bytes, compressed_bytes * MAX_DEFLATE_RATIO)
    if declared_bytes <= SMALL_ARRAY_BYTES:
        return
    with data_file.open("rb") as file:
        file.seek(-4, 2)
        # The trailer has the decompressed size modulo 2^32. An MGZ file has a short footer after its voxels.
        if (int.from_bytes(file.read(), "little") - declared_bytes) % 2**32 < 1 << 16:
            return
        file.seek(offset)
        byte_count = 0
        with suppress(EOFError), gzip.open(file) as stream:
            while byte_count < declared_bytes and (block := stream.read(BLOCK_BYTES)):
                byte_count += len(block)
    check_declared_size(path, declared_bytes, byte_count)


def iterate_decompressed_blocks(data: bytes, max_bytes: int) -> Iterator[bytes]:
    """Yield at most `max_bytes` of the zlib or gzip stream `data`, in blocks."""
    decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)
    for start in range(0, len(data), 1 << 16):
        if max_bytes <= 0 or decompressor.eof:
            return
        block = decompressor.decompress(data[start : start + (1 << 16)], max_bytes)
        max_bytes -= len(block)
        yield block
