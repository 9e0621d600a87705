"""Follow a log as it grows."""

from contextlib import suppress
from pathlib import Path


class Follower:
    def __init__(self) -> None:
        self._path: Path | None = None
        self._offset = 0

    def new_text(self, path: Path, *, whole_lines: bool = False) -> str:
        """What has come since the last call. Another path begins at its start."""
        if path != self._path:
            self._path, self._offset = path, 0
        with suppress(FileNotFoundError), open(path, "rb") as file:
            file.seek(self._offset)
            data = file.read()
            data = data[: data.rfind(b"\n") + 1] if whole_lines else data
            self._offset += len(data)
            return data.decode(errors="replace")
        return ""

    def new_lines(self, path: Path) -> list[str]:
        return self.new_text(path, whole_lines=True).splitlines()
