"""Save a dataclass in the job folder without the keys that an older gpushard would not know."""

from dataclasses import dataclass, fields
from typing import Any, Self

Json = dict[str, Any]


@dataclass(frozen=True)
class JsonFields:
    """A dataclass whose fields are the keys of a JSON object.

    A field that has a default is written only when its value differs from that default.
    """

    def to_json(self) -> Json:
        return {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if getattr(self, field.name) != field.default
        }

    @classmethod
    def from_json(cls, saved: Json) -> Self:
        return cls(**saved)
