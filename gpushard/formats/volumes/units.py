"""Parse and convert the units of length and time that microscopy formats use."""

import re
from typing import NamedTuple


class _LengthUnit(NamedTuple):
    """The size of a unit of length, and the unit's names in the two OME formats."""

    angstroms: float
    ome_xml_name: str
    ome_zarr_name: str


#: The supported units of length, by the names that gpushard uses for them.
_LENGTH_UNITS = {
    "pm": _LengthUnit(1e-2, "pm", "picometer"),
    "angstrom": _LengthUnit(1.0, "Å", "angstrom"),
    "nm": _LengthUnit(10.0, "nm", "nanometer"),
    "um": _LengthUnit(1e4, "µm", "micrometer"),
    "mm": _LengthUnit(1e7, "mm", "millimeter"),
    "cm": _LengthUnit(1e8, "cm", "centimeter"),
    "inch": _LengthUnit(2.54e8, "in", "inch"),
    "m": _LengthUnit(1e10, "m", "meter"),
}
#: Maps each accepted spelling, in lower case, to a key of `_LENGTH_UNITS`.
_SPELLINGS = {
    spelling.lower(): name
    for name, unit in _LENGTH_UNITS.items()
    for spelling in (name, unit.ome_xml_name, unit.ome_zarr_name)
}
# U+03BC is the Greek letter mu, which looks like the micro sign above but is another character.
_SPELLINGS |= {"micron": "um", "\u03bcm": "um", "a": "angstrom", "ångström": "angstrom"}
#: A final "s" is a plural, as in "microns", only in a spelling that has at least this length.
_MIN_PLURAL_LENGTH = 4

_SECONDS_PER_UNIT = {
    **dict.fromkeys(("ns", "nanosecond"), 1e-9),
    **dict.fromkeys(("us", "µs", "microsecond"), 1e-6),
    **dict.fromkeys(("ms", "msec", "millisecond"), 1e-3),
    **dict.fromkeys(("s", "sec", "second"), 1.0),
    **dict.fromkeys(("min", "minute"), 60.0),
    **dict.fromkeys(("h", "hr", "hour"), 3600.0),
    **dict.fromkeys(("d", "day"), 86400.0),
}


def length(name: str | None) -> str | None:
    """Return gpushard's name for a unit of length, such as "um" for "microns", or None."""
    # ImageJ writes the micro sign as a backslash escape.
    text = re.sub(r"\\u([0-9a-fA-F]{4})", lambda match: chr(int(match[1], 16)), name or "")
    text = text.strip().lower().replace("metre", "meter")
    if text not in _SPELLINGS and len(text) >= _MIN_PLURAL_LENGTH:
        text = text.removesuffix("s")
    return _SPELLINGS.get(text)


def angstroms(name: str | None) -> float | None:
    """Return the size of a unit of length in angstroms, or None if the unit is unknown."""
    unit = length(name)
    return _LENGTH_UNITS[unit].angstroms if unit else None


def in_ome_xml(name: str | None) -> str | None:
    """Return OME-XML's name for a unit of length, or None if the unit is unknown."""
    unit = length(name)
    return _LENGTH_UNITS[unit].ome_xml_name if unit else None


def in_ome_zarr(name: str | None) -> str | None:
    """Return OME-Zarr's name for a unit of length, or None if the unit is unknown."""
    unit = length(name)
    return _LENGTH_UNITS[unit].ome_zarr_name if unit else None


def seconds(value: object, unit: object) -> float | None:
    """Convert a duration to seconds. Return None unless it is a positive number in a known unit."""
    scale = _SECONDS_PER_UNIT.get(str(unit).lower())
    if scale and isinstance(value, int | float) and value > 0:
        return value * scale
    return None


def to_common_unit(
    sizes: list[float], units: list[str | None]
) -> tuple[tuple[float, ...], str | None]:
    """Convert sizes that each have their own unit to the last unit. Return the sizes and that unit.

    A size that cannot be converted becomes 0, which means unknown.
    """
    common_unit = units[-1]
    common_angstroms = angstroms(common_unit)

    def convert(size: float, unit: str | None) -> float:
        if unit == common_unit:
            return size
        if not common_angstroms:
            return 0
        return size * (angstroms(unit) or 0) / common_angstroms

    return tuple(map(convert, sizes, units)), length(common_unit) or common_unit
