"""Find what, in a Keras model's architecture, would run code from the file when it is loaded.

Keras's own safe mode is not enough. tf-keras applies it only to .keras files, and even then
imports and calls whatever a file names.
"""

import builtins
import json
import re
from collections.abc import Iterator
from typing import Any

_LAYERS = {"Lambda", "__lambda__", "TorchModuleWrapper"}
_BUILDING_BLOCKS = re.compile(
    r"builtins|(?:tf_)?keras(?:\.src)?(?:\.(?:activations|backend|constraints|dtensor|engine"
    r"|experimental|initializers|layers|losses|metrics|mixed_precision|models|optimizers|premade_models"
    r"|regularizers|utils\.feature_space)(?:\.\w+)*)?"
)
#: The functions of TensorFlow that only compute.
_ARITHMETIC = re.compile(
    r"(?:compat\.v[12]\.)?(?:(?!load_|py_func|numpy_function|[Pp]rint|\w*_files?$)\w+"
    r"|io\.(?:decode|encode|parse)_\w+|(?:__operators__|bitwise|debugging|dtypes|experimental\.numpy"
    r"|image|keras\.backend|linalg|manip|math|nn|quantization|ragged|random|sets|signal|sparse"
    r"|strings|RaggedTensor|SparseTensor)\.[\w.]+)"
)
_OPERATIONS = re.compile(r"File|PyFunc|Print|Save|Restore|Checkpoint|Summary|Dataset|Reader")


def own_code(architecture: str, *, tf_keras: bool) -> str | None:
    """The first such thing, in words that follow the file's name."""
    try:
        config = json.loads(architecture)
        if isinstance(config, dict):
            config.pop("compile_config", None)  # it is never restored
        checks = (_lambda, _call) if tf_keras else (_lambda,)
        return next(filter(None, (check(part) for part in parts(config) for check in checks)), None)
    except (ValueError, RecursionError):
        return "has an architecture that cannot be read"


def parts(value: Any) -> Iterator[dict[str, Any]]:
    """Every dictionary in an architecture, at any depth."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from parts(item)


def _lambda(part: dict[str, Any]) -> str | None:
    names = {re.split(r"[.>]", str(part.get(key)))[-1] for key in ("class_name", "registered_name")}
    if found := names & _LAYERS:
        return f"has a {found.pop().replace('__lambda__', 'Lambda')} layer"
    if any(key.endswith("_type") and value == "lambda" for key, value in part.items()):
        return "has a layer with a Python lambda"
    return None


def _call(part: dict[str, Any]) -> str | None:
    module, name, config = part.get("module"), part.get("class_name"), part.get("config")
    if module and name:
        called = f"{config if name == 'function' else name}"
        # Keras files its own functions, such as relu, under Python's builtins.
        names = {called, str(part.get("registered_name"))} - {"None"}
        is_pythons = module == "builtins" and names & vars(builtins).keys()
        if is_pythons or "." in called or not _BUILDING_BLOCKS.fullmatch(str(module)):
            return f"calls {module}.{called}"
    for key in ("function", "cls_symbol"):
        if isinstance(part.get(key), str) and not _ARITHMETIC.fullmatch(part[key]):
            return f"calls tf.{part[key]}"
    for key in ("attr_name", "method_name"):
        if str(part.get(key)).startswith("_"):
            return f"uses the attribute {part[key]}"
    node = part.get("node_def")
    if isinstance(node, dict) and _OPERATIONS.search(str(node.get("op"))):
        return f"has the operation {node['op']}"
    return None
