"""Just enough of the protobuf wire format to swap the tensors of a serialized model.

Protobuf itself parses everything else. Only field headers are read here, so passing over a
tensor costs the same whatever its size.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

from onnx_stable._files.blobs import Piece, size_of
from onnx_stable._files.contents import MAX_NESTING

VARINT, FIXED64, BYTES, GROUP_START, GROUP_END, FIXED32 = range(6)
MAX_MESSAGE_DEPTH = 100  # protobuf's own limit

_WINDOW = 4096
_LONGEST_HEADER = 20  # two varints

# For each message that can hold a tensor: field number -> (message, whether it repeats).
_ROUTES: dict[str, dict[int, tuple[str, bool]]] = {
    "model": {7: ("graph", False), 20: ("training", True), 25: ("function", True)},
    "training": {1: ("graph", False), 2: ("graph", False)},
    "function": {7: ("node", True), 11: ("attribute", True)},
    "graph": {1: ("node", True), 5: ("tensor", True), 15: ("sparse", True)},
    "node": {5: ("attribute", True)},
    "attribute": {
        5: ("tensor", False),
        6: ("graph", False),
        10: ("tensor", True),
        11: ("graph", True),
        22: ("sparse", False),
        23: ("sparse", True),
    },
    "sparse": {1: ("tensor", False), 2: ("tensor", False)},
}
_ATTRIBUTE_LISTS = (7, 8, 9)  # floats, ints, strings: one field an element, and no tensor beside

# (number, wire type, where the header starts, where the value starts, where it ends)
Field = tuple[int, int, int, int, int]


class MalformedError(Exception):
    def __init__(self, offset: int) -> None:
        self.offset = offset


class OverrunError(MalformedError):
    """A field needs the bytes up to `offset`, which is past the end of what holds it."""


class TooDeepError(Exception):
    pass


def varint(value: int) -> bytes:
    out = bytearray()
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)
    return bytes(out)


@functools.lru_cache(1024)
def header(number: int, length: int) -> bytes:
    return varint(number << 3 | BYTES) + varint(length)


@functools.lru_cache(256)  # a name is soon written again, as the next node's input
def counted(text: str | bytes) -> bytes:
    """Protobuf hands back bytes for a string that is not UTF-8, and decoding them says so."""
    content = (text if isinstance(text, str) else text.decode()).encode()
    return header(1, len(content))[1:] + content


def fields(file: BinaryIO, start: int, end: int) -> Iterator[Field]:
    """The fields of the message in file[start:end]. The caller may move the file meanwhile."""
    window, base, position, open_groups = b"", start, start, 0
    while position < end:
        if position + _LONGEST_HEADER > base + len(window) and base + len(window) < end:
            file.seek(position)
            window, base = file.read(min(_WINDOW, end - position)), position
        try:
            tag, at = _read_varint(window, position - base)
            number, kind = tag >> 3, tag & 7
            if not 0 < number < 1 << 29 or kind > FIXED32:
                raise ValueError
            if kind == BYTES:
                length, at = _read_varint(window, at)
            elif kind == VARINT:
                length = _read_varint(window, at)[1] - at
            else:
                length = 8 if kind == FIXED64 else 4 if kind == FIXED32 else 0
        except IndexError:
            raise OverrunError(end + 1) from None
        except ValueError:
            raise MalformedError(position) from None
        stop = base + at + length
        if stop > end:
            raise OverrunError(stop)
        if kind in (GROUP_START, GROUP_END):  # obsolete, but legal among unknown fields
            open_groups += 1 if kind == GROUP_START else -1
            if not 0 <= open_groups <= MAX_MESSAGE_DEPTH:
                raise MalformedError(position)
        elif not open_groups:
            yield number, kind, position, base + at, stop
        position = stop


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = data[at]
    if value < 0x80:
        return value, at + 1
    value &= 0x7F
    for shift in range(7, 70, 7):
        at += 1
        value |= (data[at] & 0x7F) << shift
        if data[at] < 0x80:
            return value, at + 1
    raise ValueError


@dataclass
class Splicer:
    """Rebuilds a serialized model around replaced tensors. Each callback is given a byte range."""

    file: BinaryIO
    worth_entering: Callable[[int, int], bool]
    replace_tensor: Callable[[int, int], list[Piece] | None]
    keep: Callable[[int, int], Piece]

    def model(self, size: int) -> list[Piece]:
        return self._message("model", 0, size, 0) or [self.keep(0, size)]

    def _message(self, message: str, start: int, end: int, depth: int) -> list[Piece] | None:
        """The message's new content, or None if it stays as it is."""
        if message == "graph" and depth >= 3 * (MAX_NESTING + 1):  # node, attribute, graph
            raise TooDeepError
        if message == "tensor":
            return self.replace_tensor(start, end)
        routes = _ROUTES[message]
        pieces: list[Piece] = []
        kept_from = start
        seen: set[int] = set()
        for number, kind, field_start, value_start, stop in fields(self.file, start, end):
            if message == "attribute" and number in _ATTRIBUTE_LISTS and not pieces:
                return None
            if kind != BYTES or number not in routes:
                continue
            inner, repeats = routes[number]
            if not repeats:
                if number in seen:
                    return None  # protobuf merges the two, so neither is a whole message
                seen.add(number)
            if not self.worth_entering(value_start, stop):
                continue
            try:
                content = self._message(inner, value_start, stop, depth + 1)
            except OverrunError:
                raise MalformedError(field_start) from None  # the file itself is long enough
            if content is not None:
                pieces += [self.keep(kept_from, field_start), header(number, size_of(content))]
                pieces += content
                kept_from = stop
        return [*pieces, self.keep(kept_from, end)] if pieces else None
