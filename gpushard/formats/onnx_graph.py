"""What an ONNX file says of itself, read without any ONNX library and without its weights.

The numbers are those of the fields in onnx.proto.
"""

import mmap
from collections.abc import Iterator
from pathlib import Path

from gpushard.formats import protobuf

_VERSION, _GRAPH, _OPERATOR_SETS = 1, 7, 8
_EXTERNAL_DATA, _KEY, _VALUE = 13, 1, 2
#: For each kind of message, the fields through which a tensor can be reached, and their kinds.
_HOLDS = {
    "model": {_GRAPH: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}


def external_data(path: Path) -> list[str] | None:
    """The names of the files that hold the model's weights. None if it is no whole ONNX model."""
    try:
        with open(path, "rb") as file:
            model = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        if next(protobuf.fields(model))[0] != _VERSION or not all(
            protobuf.parts(model, field) for field in (_GRAPH, _OPERATOR_SETS)
        ):
            return None
        return sorted(set(_locations(model, "model")))
    except (ValueError, RecursionError):
        return None


def _locations(message: memoryview, kind: str) -> Iterator[str]:
    for number, value in protobuf.fields(message):
        if not isinstance(value, memoryview):
            continue
        if kind != "tensor":
            if number in _HOLDS[kind]:
                yield from _locations(value, _HOLDS[kind][number])
        elif number == _EXTERNAL_DATA and b"location" in map(bytes, protobuf.parts(value, _KEY)):
            yield from (bytes(name).decode() for name in protobuf.parts(value, _VALUE))
