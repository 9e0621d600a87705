"""List the versions of the packages that this process has imported."""

from __future__ import annotations

import platform
import sys
import warnings

#: The standard modules that have a `__version__`. Python lists its own modules only from 3.10.
_STANDARD_MODULES = frozenset(
    getattr(sys, "stdlib_module_names", ("argparse", "csv", "ctypes", "decimal", "json", "re"))
) | {"distutils", "ipaddress", "logging", "optparse", "platform", "socketserver", "zlib"}


def imported() -> dict[str, str]:
    """Return the version of Python, and of each imported package that states a version."""
    versions = {"python": platform.python_version()}
    for name, module in sorted(sys.modules.copy().items()):
        is_package = "." not in name and not name.startswith("_") and name not in _STANDARD_MODULES
        if is_package and getattr(module, "__name__", None) == name:
            version = _version_of(module)
            if isinstance(version, str):
                versions[name] = str(version)
    return versions


def _version_of(module: object) -> object:
    # Some packages compute the attribute on demand, and may then warn or fail.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return getattr(module, "__version__", None)
        except Exception:
            return None
