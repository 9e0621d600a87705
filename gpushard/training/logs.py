"""Follow a log as it grows."""

from contextlib import suppress
from pathlib import Path


class LogFollower:
    """A reader that returns each part of a log once. If the path changes, it starts over."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._offset = 0

    def new_text(self, path: Path, *, whole_lines: bool = False) -> str:
        """Return the text that was added since the last call, or "" if the log does not exist.

        With `whole_lines`, an unfinished last line is left for a later call.
        """
        if path != self._path:
            self._path = path
            self._offset = 0
        with suppress(FileNotFoundError), open(path, "rb") as file:
            file.seek(self._offset)
            data = file.read()
            if whole_lines:
                data = data[: data.rfind(b"\n") + 1]
            self._offset += len(data)
            return data.decode(errors="replace")
        return ""

    def new_lines(self, path: Path) -> list[str]:
        """Return the complete lines that were added since the last call."""
        return self.new_text(path, whole_lines=True).splitlines()
