"""TFRecord framing: find and verify a block of records at a time, with no Python per record.

A record is a 64-bit length, its checksum, the payload, and the payload's checksum.
"""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
from fastcrc.crc32 import iscsi as crc32c
from numpy.typing import NDArray

from tfdbg_triage.dump.schema import DecodeError, Event
from tfdbg_triage.dump.storage import Bytes, File, is_url
from tfdbg_triage.errors import LimitError
from tfdbg_triage.limits import MAX_RECORD_BYTES

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
Words = NDArray[np.uint32]

HEADER = 12
FOOTER = 4
BLOCK_BYTES = 2 << 20
_REMOTE_BLOCK_BYTES = 16 << 20
_MASK_DELTA = 0xA282EAD8
_WALL_TIME_TAG = 0x09  # Every payload starts with it, which narrows the search for headers.
# A checksum xor this word, read after the bytes it covers, puts CRC32C back in its initial state.
_CRC_RESET = 0x9BE09BAB


class Flaw(NamedTuple):
    """Bytes that hold no usable record. `torn` means that the file ends inside one."""

    kind: Literal["corrupt", "torn"]
    file: str
    offset: int
    length: int


@dataclass(slots=True)
class Block:
    """Verified payloads, as positions in `data`, which is reused once the next block is read."""

    file: File
    base: int
    data: Bytes
    starts: Ints
    lengths: Ints
    flaws: list[Flaw]
    end: int

    @property
    def offsets(self) -> Ints:
        return self.starts + (self.base - HEADER)

    def events(self, rows: Any = slice(None)) -> Iterator[tuple[int, Any]]:
        """Each record's file offset and message. One that does not parse becomes a flaw."""
        view, parse, shift = self.data.data, Event.FromString, self.base - HEADER
        places = zip(self.starts[rows].tolist(), self.lengths[rows].tolist(), strict=True)
        for start, length in places:
            try:
                yield start + shift, parse(view[start : start + length])
            except DecodeError:
                self.reject(start + shift, length)

    def reject(self, offset: int, payload_length: int = 0) -> None:
        self.flaws.append(Flaw("corrupt", self.file.name, offset, payload_length + HEADER + FOOTER))


def merged(flaws: Iterable[Flaw]) -> list[Flaw]:
    """In file order, with damage that spans several blocks or records as one."""
    joined: list[Flaw] = []
    for flaw in sorted(set(flaws), key=lambda flaw: (flaw.file, flaw.offset)):
        last = joined[-1] if joined else None
        if (
            last
            and last.file == flaw.file
            and last.kind == "corrupt"
            and flaw.offset <= last.offset + last.length
        ):
            joined[-1] = last._replace(
                length=max(last.length, flaw.offset + flaw.length - last.offset)
            )
        else:
            joined.append(flaw)
    return joined


def at_every_byte(data: Bytes, dtype: str) -> NDArray[Any]:
    """A view whose item i is the value that starts at byte i."""
    count = max(len(data) - np.dtype(dtype).itemsize + 1, 0)
    return np.ndarray((count,), dtype, data.data, strides=(1,))


def frame(payload: bytes) -> bytes:
    """One payload as a whole record."""
    length = struct.pack("<Q", len(payload))
    return b"".join(part + _masked_crc(part) for part in (length, payload))


def read_blocks(
    file: File, start: int = 0, stop: int | None = None, aligned: bool = True
) -> Iterator[Block]:
    """The records that begin in `start:stop`. Unless `aligned`, seek the first header."""
    stop = file.size if stop is None else min(stop, file.size)
    usual_size = _REMOTE_BLOCK_BYTES if is_url(file.path) else BLOCK_BYTES
    needed = 0
    buffer, scratch = np.empty(0, np.uint8), np.empty(0, np.bool_)
    while start < stop:
        # Reading a little past `stop` usually saves a second read for the last record.
        size = min(max(min(usual_size, stop - start + 8192), needed), file.size - start)
        if len(buffer) < size:
            buffer, scratch = np.empty(size, np.uint8), np.empty(min(size, usual_size), np.bool_)
        file.read_into(start, buffer[:size])
        block, needed = _split(file, start, buffer[:size], scratch, stop - start, aligned)
        aligned = aligned or len(block.starts) > 0 or needed > 0
        start = block.end
        yield block


def read_events(
    file: File, flaws: list[Flaw], start: int = 0, stop: int | None = None
) -> Iterator[tuple[int, Any]]:
    """Each record's offset and message. What cannot be read is added to `flaws`."""
    for block in read_blocks(file, start, stop):
        yield from block.events()
        flaws += block.flaws


def _split(
    file: File, base: int, data: Bytes, scratch: Flags, stop: int, aligned: bool
) -> tuple[Block, int]:
    """Frame `data`. Also returns how many bytes the next block needs for its first record."""
    searched = min(len(data), len(scratch))  # A block is only larger to hold one large record.
    heads, lengths, length_crcs = _find_headers(data[:searched], scratch)
    ends = heads + lengths + (HEADER + FOOTER)
    breaks = np.append(np.flatnonzero(ends[:-1] != heads[1:]) + 1, len(heads))
    at_file_end = base + len(data) == file.size
    kept = np.zeros(len(heads), np.bool_)
    flaws: list[Flaw] = []
    position = needed = 0
    while position < min(stop, len(data)):
        first = int(heads.searchsorted(position))
        if first == len(heads) or heads[first] > position:
            last_chance = len(data) if at_file_end and searched == len(data) else searched - HEADER
            resume = int(heads[first]) if first < len(heads) else last_chance
            if resume <= position or (first == len(heads) and position and not at_file_end):
                break
            if aligned:
                torn = at_file_end and len(data) - position <= HEADER
                kind: Any = "torn" if torn else "corrupt"
                flaws.append(Flaw(kind, file.name, base + position, resume - position))
            position = resume
            continue
        aligned = True
        chain_end = int(breaks[breaks.searchsorted(first, "right")])
        fitting = int(ends[first:chain_end].searchsorted(len(data), "right"))
        last = first + min(fitting, int(heads[first:chain_end].searchsorted(stop)))
        if last == first:
            needed = _size_of_overhang(file, base + position, int(ends[first]) - position, flaws)
            position = position if needed else file.size - base
            break
        kept[first:last] = True
        _chain_checksums(data, heads[first:last], ends[first:last], length_crcs[first:last])
        for bad in _failing(data, heads, ends, first, last):
            kept[bad] = False
            size = int(ends[bad] - heads[bad])
            flaws.append(Flaw("corrupt", file.name, base + int(heads[bad]), size))
        position = int(ends[last - 1])
    block = Block(file, base, data, heads[kept] + HEADER, lengths[kept], flaws, base + position)
    return block, needed


def _size_of_overhang(file: File, offset: int, size: int, flaws: list[Flaw]) -> int:
    """Judge a record that runs past its block: 0 if the file ends inside it."""
    if size > MAX_RECORD_BYTES:
        raise LimitError(
            f"{file.name} declares a record of {size:,} bytes at offset {offset:,}; "
            f"the limit is {MAX_RECORD_BYTES:,}."
        )
    if offset + size <= file.size:
        return size
    flaws.append(Flaw("torn", file.name, offset, file.size - offset))
    return 0


def _find_headers(data: Bytes, scratch: Flags) -> tuple[Ints, Ints, Words]:
    """Every place where a length is followed by its own checksum and the start of a message."""
    heads = _positions_of_tag(data, scratch) - HEADER
    heads = heads[heads.searchsorted(0) :]
    headers = at_every_byte(data, "V12")[heads].view("<u4").reshape(-1, 3)
    lengths = headers[:, 0]
    low, high = _length_crc_tables()
    crcs = low.take(lengths & 0xFFFF) ^ high.take(lengths >> 16)
    valid = np.flatnonzero((crcs == _unmask(headers[:, 2])) & (headers[:, 1] == 0))
    return heads[valid], lengths[valid].astype(np.int64), crcs[valid]


def _positions_of_tag(data: Bytes, scratch: Flags) -> Ints:
    """Hits are rare, so finding the words that hold one first takes half the time."""
    words = data[: len(data) // 8 * 8].view(np.uint64)
    matches = scratch[: words.nbytes]
    hits = np.equal(words.view(np.uint8), _WALL_TIME_TAG, out=matches).view(np.uint64)
    with_hit = (hits != 0).nonzero()[0]
    within = hits.take(with_hit).view(np.bool_).nonzero()[0]
    in_the_rest = (data[words.nbytes :] == _WALL_TIME_TAG).nonzero()[0] + words.nbytes
    return np.concatenate([with_hit.take(within >> 3) * 8 + (within & 7), in_the_rest])


@cache
def _length_crc_tables() -> tuple[Words, Words]:
    """CRC is linear, so a length's checksum is the xor of its two halves' entries."""
    of_zero = crc32c(bytes(8))
    tables = []
    for shift, constant in ((0, of_zero), (16, 0)):
        table = np.array([constant], np.uint32)
        for bit in range(shift, shift + 16):
            table = np.append(
                table, table ^ np.uint32(crc32c(struct.pack("<Q", 1 << bit)) ^ of_zero)
            )
        tables.append(table)
    return tables[0], tables[1]


def _chain_checksums(data: Bytes, heads: Ints, ends: Ints, length_crcs: Words) -> None:
    """Rewrite the stored checksums so that any run of sound records has a CRC of zero."""
    words = at_every_byte(data, "<u4")
    words[heads + 8] = length_crcs ^ np.uint32(_CRC_RESET)
    footers = ends - FOOTER
    words[footers] = _unmask(words[footers]) ^ np.uint32(_CRC_RESET)


def _failing(data: Bytes, heads: Ints, ends: Ints, first: int, last: int) -> list[int]:
    if crc32c(data[heads[first] : ends[last - 1]].data) == 0:
        return []
    if last - first == 1:
        return [first]
    middle = (first + last) // 2
    return _failing(data, heads, ends, first, middle) + _failing(data, heads, ends, middle, last)


def _unmask(stored: Words) -> Words:
    rotated: Any = stored - np.uint32(_MASK_DELTA)
    unmasked: Words = (rotated >> np.uint32(17)) | (rotated << np.uint32(15))
    return unmasked


def _masked_crc(data: bytes) -> bytes:
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF)
