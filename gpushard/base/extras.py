"""Optional libraries, which are installed with gpushard's extras."""

from importlib.util import find_spec

from gpushard.base.errors import UsageError


def missing(*modules: str) -> list[str]:
    return [name for name in modules if not _exists(name)]


def require(extra: str | None, *modules: str) -> None:
    """Refuse to go on without the modules. They come with that extra, or with gpushard itself."""
    if names := ", ".join(missing(*modules)):
        what, target = (f"gpushard's `{extra}` extra", f"'.[{extra}]'") if extra else ("it", ".")
        clone = "its" if extra else "gpushard's"
        raise UsageError(
            f"This needs {names}. Install {what}: in {clone} clone, `pip install {target}`."
        )


def _exists(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:
        return False
