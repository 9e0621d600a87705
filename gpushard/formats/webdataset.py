"""Read WebDataset tars, in which consecutive files with one key form a sample.

A file's key is its path up to the first dot of its name. The rest is its extension.
"""

import io
import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

BLOCK_BYTES = tarfile.BLOCKSIZE
#: The two empty blocks with which a complete tar ends.
END = bytes(2 * BLOCK_BYTES)
#: The name under which a sample holds its key.
KEY = "__key__"

#: WebDataset reserves a top-level name such as __meta__ for data about the whole tar.
_METADATA_NAME = re.compile(r"__[^/]*__(?:/|$)")
_MAGIC_OFFSET = 257


class TarError(Exception):
    """A tar that is damaged, or is no WebDataset. The message can follow the tar's name."""


@dataclass
class Sample:
    """The files of one sample."""

    key: str
    #: The bytes that each file has in the tar, with its headers.
    ranges: list[range] = field(default_factory=list)
    #: The content of each file, by extension. Each is empty if the contents are not being read.
    contents: dict[str, bytes] = field(default_factory=dict)

    @property
    def start(self) -> int:
        """The offset of the sample's first header."""
        return self.ranges[0].start

    @property
    def extension_of_smallest_file(self) -> str:
        """The extension of the file that has the fewest blocks. In a tie, the last file wins."""
        sizes = dict(zip(self.contents, map(len, self.ranges), strict=True))
        return min(reversed(sizes), key=sizes.__getitem__)


def split_name(path: str) -> tuple[str, str]:
    """Return the key and the lower-case extension of a path: ("a/1", "seg.png") for a/1.seg.PNG."""
    folder, slash, name = path.rpartition("/")
    stem, _, extension = name.partition(".")
    return folder + slash + stem, extension.lower()


def check_end(stream: BinaryIO, size: int) -> None:
    """Raise TarError if a tar lacks its end, as it does after an interrupted download."""
    stream.seek(max(0, size - len(END)))
    if size % BLOCK_BYTES or stream.read(len(END)) != END:
        raise TarError("is cut off: it lacks the empty blocks that end a tar. Copy it again")


def samples(
    stream: BinaryIO, start: int, stop: int, *, with_contents: bool = False
) -> Iterator[Sample]:
    """Yield the samples between two offsets, each of which is a header's or the tar's end."""
    sample = None
    extensions_by_key: dict[str, frozenset[str]] = {}
    for member_range, member in _files(stream, start, stop):
        key, extension = split_name(member.name)
        if sample and sample.key != key:
            _check_not_scattered(sample, extensions_by_key)
            yield sample
            sample = None
        sample = sample or Sample(key)
        if extension in sample.contents or extension == KEY:
            raise TarError(
                f"has {member.name} twice in one sample, at byte {member_range.start:,}. Give "
                "each sample a key of its own, without a dot"
            )
        sample.ranges.append(member_range)
        sample.contents[extension] = b""
        if with_contents:
            stream.seek(member.offset_data)
            sample.contents[extension] = stream.read(member.size)
    if sample:
        _check_not_scattered(sample, extensions_by_key)
        yield sample


def check_no_sample_is_scattered(stream: BinaryIO, size: int) -> None:
    """Read every header of a tar. Raise TarError if a sample's files lie in different places."""
    for _ in samples(stream, 0, size):
        pass


def _check_not_scattered(sample: Sample, extensions_by_key: dict[str, frozenset[str]]) -> None:
    """Raise TarError if other files of the sample came earlier. A repeated sample is accepted."""
    extensions = frozenset(sample.contents)
    if extensions.isdisjoint(extensions_by_key.get(sample.key, extensions)):
        raise TarError(
            f"has the files of the sample {sample.key} in different places, so they would become "
            "separate samples. Make the tar with `tar --sort=name`, and give every file an "
            "extension"
        )
    extensions_by_key[sample.key] = extensions


def next_sample_start(stream: BinaryIO, target: int, size: int) -> int | None:
    """Return where some sample begins soon after `target`, or None if there is no such sample.

    The search can be misled by a tar within the tar. `samples` then fails for the range that ends
    at the returned offset, so a wrong offset never gives a wrong result.
    """
    offset = stream.seek(target - target % BLOCK_BYTES)
    while not is_header(stream.read(BLOCK_BYTES)):
        offset += BLOCK_BYTES
        if offset >= size:
            return None
    members = _files(stream, offset, size)
    # An earlier header may hold the true name of the first file, so that name is not used.
    next(members, None)
    first_key = None
    for member_range, member in members:
        key, _ = split_name(member.name)
        if first_key is not None and key != first_key:
            return member_range.start
        first_key = key
    return None


def is_header(block: bytes) -> bool:
    """Return whether a block is the header of a tar's member."""
    if not block.startswith(b"ustar", _MAGIC_OFFSET):
        return False
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


def _files(stream: BinaryIO, start: int, stop: int) -> Iterator[tuple[range, tarfile.TarInfo]]:
    """Yield the members that belong to samples."""
    for member_range, member in _members(stream, start, stop):
        name = member.name.removeprefix("./")
        is_hidden = name.rpartition("/")[2].startswith(".")
        if member.isdir() or is_hidden or _METADATA_NAME.match(name):
            continue
        if member.issparse():
            raise TarError(f"has {member.name} as a sparse file. Make the tar without --sparse")
        if not member.isreg():
            raise TarError(
                f"has {member.name}, which is a link or a special file. Make the tar with "
                "`tar --dereference --hard-dereference`"
            )
        yield member_range, member


def _members(stream: BinaryIO, start: int, stop: int) -> Iterator[tuple[range, tarfile.TarInfo]]:
    """Yield each member, with the bytes that it has in the tar.

    This does not iterate over a `TarFile`, which ends silently at a damaged header.
    """
    with tarfile.TarFile(fileobj=io.BytesIO(END), encoding="utf-8") as tar:
        tar.fileobj = stream
        offset = start
        while offset < stop:
            stream.seek(offset)
            try:
                member = tarfile.TarInfo.fromtarfile(tar)
            except tarfile.TarError as error:
                stream.seek(offset)
                if stream.read(BLOCK_BYTES) != bytes(BLOCK_BYTES):
                    raise TarError(f"is damaged at byte {offset:,} ({error})") from None
                offset += BLOCK_BYTES  # Further members may follow, if tars were concatenated.
                continue
            if not offset < tar.offset <= stop:
                raise TarError(
                    f"has {member.name} at byte {offset:,}, which does not end by byte {stop:,}. "
                    "The tar may be damaged. If it holds other tars, split it into a new --job "
                    "with --shard-records"
                )
            yield range(offset, tar.offset), member
            offset = tar.offset
