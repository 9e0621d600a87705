"""Find the external weight files of an ONNX model, without using an ONNX library.

The weights themselves are not read.

The field numbers in this module are those of onnx.proto.
"""

import mmap
from collections.abc import Iterator
from pathlib import Path

from gpushard.formats import protobuf

# Fields of ModelProto.
_IR_VERSION = 1
_GRAPH = 7
_OPERATOR_SETS = 8
# The field of TensorProto that lists key-value entries, and the fields of such an entry.
_EXTERNAL_DATA = 13
_ENTRY_KEY = 1
_ENTRY_VALUE = 2
#: For each kind of message: the fields that can lead to a tensor, and the kind of message in each.
_CHILD_KINDS = {
    "model": {_GRAPH: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}


def external_data_files(path: Path) -> list[str] | None:
    """Return the names of the other files that hold a model's weights.

    Return None if the file is not a complete ONNX model.
    """
    try:
        with open(path, "rb") as file:
            model = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        first_field, _ = next(protobuf.fields(model))
        if first_field != _IR_VERSION:
            return None
        if not all(protobuf.submessages(model, field) for field in (_GRAPH, _OPERATOR_SETS)):
            return None
        return sorted(set(_find_locations(model, "model")))
    except (ValueError, RecursionError):
        return None


def _find_locations(message: memoryview, kind: str) -> Iterator[str]:
    """Yield the file name of every external tensor within a message of the given kind."""
    for number, value in protobuf.fields(message):
        if not isinstance(value, memoryview):
            continue
        if kind == "tensor":
            if number == _EXTERNAL_DATA:
                yield from _entry_locations(value)
        elif number in _CHILD_KINDS[kind]:
            yield from _find_locations(value, _CHILD_KINDS[kind][number])


def _entry_locations(entry: memoryview) -> list[str]:
    """Return the file name in a tensor's key-value entry, or [] unless the key is "location"."""
    keys = [bytes(key) for key in protobuf.submessages(entry, _ENTRY_KEY)]
    if b"location" not in keys:
        return []
    return [bytes(name).decode() for name in protobuf.submessages(entry, _ENTRY_VALUE)]
