"""WebDataset tars, as the real package writes them and as `tar` would."""

import io
import random
import tarfile


def samples(count, *, first=0, size=300):
    numbers = range(first, first + count)
    return [
        {"__key__": f"cats/{n:04}", "jpg": random.Random(n).randbytes(size), "txt": b"cat %d" % n}
        for n in numbers
    ]


def write_samples(name, records):
    import webdataset

    with open(name, "wb") as file, webdataset.TarWriter(file, encoder=False) as writer:
        for record in records:
            writer.write(record)
    return records


def tar_of(*members):
    """The bytes of a tar. A member is a TarInfo, or a name and a content."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                tar.addfile(member)
            else:
                header = tarfile.TarInfo(member[0])
                header.size = len(member[1])
                tar.addfile(header, io.BytesIO(member[1]))
    return buffer.getvalue()
