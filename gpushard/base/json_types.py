"""The type of the JSON documents that gpushard reads and writes."""

from typing import Any

#: A JSON object whose values differ in type from key to key, such as a saved plan or a file's
#: attributes. Code that knows the keys should convert it to a dataclass.
JsonObject = dict[str, Any]
