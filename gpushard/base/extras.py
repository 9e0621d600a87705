"""Check for the optional libraries that come with gpushard's extras."""

from importlib.util import find_spec

from gpushard.base.errors import UsageError


def missing(*modules: str) -> list[str]:
    """Return the names of the modules that are not installed."""
    return [name for name in modules if not _is_installed(name)]


def require(extra: str | None, *modules: str) -> None:
    """Raise an error with the install command if any of the modules is missing.

    `extra` is the extra that provides the modules, or None if they are required dependencies.
    """
    names = ", ".join(missing(*modules))
    if not names:
        return
    if extra:
        remedy = (
            f"Install gpushard's `{extra}` extra: in its clone, run `pip install '.[{extra}]'`."
        )
    else:
        remedy = "Install it: in gpushard's clone, run `pip install .`."
    raise UsageError(f"This needs {names}. {remedy}")


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:
        return False
