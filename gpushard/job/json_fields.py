"""Save a dataclass in the job folder, leaving out keys that an older gpushard would not know."""

from dataclasses import dataclass, fields
from typing import Self

from gpushard.base.json_types import JsonObject


@dataclass(frozen=True)
class JsonFields:
    """A dataclass whose fields are the keys of a JSON object."""

    def to_json(self) -> JsonObject:
        """Return the fields as a JSON object, except for fields that have their default value."""
        return {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if getattr(self, field.name) != field.default
        }

    @classmethod
    def from_json(cls, saved: JsonObject) -> Self:
        """Rebuild an instance from the output of `to_json`."""
        return cls(**saved)
