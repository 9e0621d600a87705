"""Read a text file that is not split into shards, such as a reference or a table of sites."""

from collections.abc import Iterator
from pathlib import Path

from gpushard.base import InputError
from gpushard.formats import streams
from gpushard.formats.text import BOM, FramingError, Lines, check_text, record_blocks


def read_blocks(path: Path) -> Iterator[bytes]:
    """Yield a plain or compressed text file in blocks of whole lines, without a byte order mark."""
    stream = streams.open_decompressed(path)
    check_text(stream.peek(), str(path))
    try:
        for number, block in enumerate(record_blocks(stream.read, Lines())):
            yield block.removeprefix(BOM) if number == 0 else block
    except FramingError as error:
        raise InputError(f"{path}, byte {error.offset:,}: {error}.") from None
