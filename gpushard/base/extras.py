"""Optional libraries, which are installed with gpushard's extras."""

from importlib.util import find_spec

from gpushard.base.errors import UsageError


def require(extra: str, *modules: str) -> None:
    """Refuse to go on unless the modules, which come with that extra, can be imported."""
    if missing := [name for name in modules if find_spec(name) is None]:
        raise UsageError(
            f"This needs {', '.join(missing)}. Install gpushard's `{extra}` extra: in its clone, "
            f"`pip install '.[{extra}]'`."
        )
