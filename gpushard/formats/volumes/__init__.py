"""Images and volumes: their geometry, and the file formats that hold them."""

from importlib.util import find_spec

from gpushard.base.errors import UsageError


def require(*modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise UsageError(f"This needs {', '.join(missing)}: install gpushard's `volumes` extra.")
