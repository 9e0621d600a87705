"""Units of length and time, as microscopy's formats spell them."""

import re

#: For each of our units: its length in angstroms, and its names in OME-XML and OME-Zarr.
_LENGTHS = {
    "pm": (1e-2, "pm", "picometer"),
    "angstrom": (1.0, "Å", "angstrom"),
    "nm": (10.0, "nm", "nanometer"),
    "um": (1e4, "µm", "micrometer"),
    "mm": (1e7, "mm", "millimeter"),
    "cm": (1e8, "cm", "centimeter"),
    "inch": (2.54e8, "in", "inch"),
    "m": (1e10, "m", "meter"),
}
_SPELLINGS = {name.lower(): unit for unit, row in _LENGTHS.items() for name in (unit, *row[1:])}
_SPELLINGS |= {"micron": "um", "\u03bcm": "um", "a": "angstrom", "ångström": "angstrom"}
_SECONDS = {"ms": 1e-3, "msec": 1e-3, "millisecond": 1e-3, "s": 1.0, "sec": 1.0, "second": 1.0}
_SECONDS |= {"min": 60.0, "minute": 60.0, "h": 3600.0, "hr": 3600.0, "hour": 3600.0}
_SECONDS |= {"us": 1e-6, "µs": 1e-6, "microsecond": 1e-6, "ns": 1e-9, "nanosecond": 1e-9}
_SECONDS |= {"d": 86400.0, "day": 86400.0}


def length(name: str | None) -> str | None:
    """The unit as gpushard spells it; None if it is unknown. ImageJ writes µ as an escape."""
    text = re.sub(r"\\u([0-9a-fA-F]{4})", lambda code: chr(int(code[1], 16)), name or "")
    text = text.strip().lower().replace("metre", "meter")
    return _SPELLINGS.get(text) or _SPELLINGS.get(text.removesuffix("s") if text[3:] else "")


def angstroms(name: str | None) -> float | None:
    return _LENGTHS[unit][0] if (unit := length(name)) else None


def in_ome_xml(name: str | None) -> str | None:
    return _LENGTHS[unit][1] if (unit := length(name)) else None


def in_ome_zarr(name: str | None) -> str | None:
    return _LENGTHS[unit][2] if (unit := length(name)) else None


def seconds(value: object, unit: object) -> float | None:
    scale = _SECONDS.get(str(unit).lower())
    return value * scale if scale and isinstance(value, int | float) and value > 0 else None


def alike(sizes: list[float], units: list[str | None]) -> tuple[tuple[float, ...], str | None]:
    """Sizes that each have a unit, in that of the last. 0 stands for one that is unknown."""
    last = angstroms(units[-1])

    def converted(size: float, unit: str | None) -> float:
        if unit == units[-1]:
            return size
        return size * (angstroms(unit) or 0) / last if last else 0

    return tuple(map(converted, sizes, units)), length(units[-1]) or units[-1]
