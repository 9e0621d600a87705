"""Find anything in a Keras model's architecture that would run code when the model is loaded.

Keras's own safe mode is not enough. tf-keras applies that mode only to .keras files, and even then
imports and calls whatever a file names.
"""

import builtins
import json
import re
from collections.abc import Iterator

from gpushard.base.json_types import JsonObject

#: The classes that hold serialised Python code.
_CODE_CLASSES = {"Lambda", "__lambda__", "TorchModuleWrapper"}
#: The modules that a model may take its parts from, such as keras.layers or tf_keras.src.engine.
_ALLOWED_MODULES = re.compile(
    r"""
    builtins
    | (?:tf_)?keras (?:\.src)?
      (?:
        \.(?: activations | backend | constraints | dtensor | engine | experimental | initializers
            | layers | losses | metrics | mixed_precision | models | optimizers | premade_models
            | regularizers | utils\.feature_space )
        (?:\.\w+)*
      )?
    """,
    re.VERBOSE,
)
#: The functions of TensorFlow that only compute, named without the leading "tf.".
_ALLOWED_FUNCTIONS = re.compile(
    r"""
    (?:compat\.v[12]\.)?
    (?:
      # A top-level function, unless it loads a library, calls Python, prints or uses files.
      (?! load_ | py_func | numpy_function | [Pp]rint | \w*_files?$ ) \w+
      # A function of tf.io that works in memory.
      | io\.(?:decode|encode|parse)_\w+
      # Anything in these namespaces.
      | (?: __operators__ | bitwise | debugging | dtypes | experimental\.numpy | image
          | keras\.backend | linalg | manip | math | nn | quantization | ragged | random | sets
          | signal | sparse | strings | RaggedTensor | SparseTensor ) \.[\w.]+
    )
    """,
    re.VERBOSE,
)
#: Parts of the names of graph operations that use files, call Python or print.
_FORBIDDEN_OPERATIONS = re.compile(
    r"File|PyFunc|Print|Save|Restore|Checkpoint|Summary|Dataset|Reader"
)


def find_unsafe_code(architecture: str, *, tf_keras: bool) -> str | None:
    """Describe the first thing in an architecture that could run code, or return None.

    The description completes a sentence whose subject is the file, as in "has a Lambda layer". Set
    `tf_keras` if the file is from Keras 2 or older, which needs stricter checks.
    """
    try:
        config = json.loads(architecture)
        if isinstance(config, dict):
            config.pop("compile_config", None)  # This part is never restored.
        for part in nested_dicts(config):
            danger = _find_lambda(part)
            if tf_keras and not danger:
                danger = _find_forbidden_call(part)
            if danger:
                return danger
    except (ValueError, RecursionError):
        return "has an architecture that cannot be read"
    return None


def nested_dicts(value: object) -> Iterator[JsonObject]:
    """Yield every dict in a JSON value, at any depth, with each dict before its contents."""
    if isinstance(value, dict):
        yield value
        for item in value.values():
            yield from nested_dicts(item)
    elif isinstance(value, list):
        for item in value:
            yield from nested_dicts(item)


def _find_lambda(part: JsonObject) -> str | None:
    """Describe any serialised Python code that one dict of an architecture holds."""
    # A name may be qualified, as in "keras.layers.Lambda" or "Custom>Lambda".
    names = {re.split(r"[.>]", str(part.get(key)))[-1] for key in ("class_name", "registered_name")}
    if code_classes := names & _CODE_CLASSES:
        return f"has a {code_classes.pop().replace('__lambda__', 'Lambda')} layer"
    if any(key.endswith("_type") and value == "lambda" for key, value in part.items()):
        return "has a layer with a Python lambda"
    return None


def _find_forbidden_call(part: JsonObject) -> str | None:
    """Describe any unsafe call, attribute or operation in one dict of an architecture."""
    module = part.get("module")
    class_name = part.get("class_name")
    if module and class_name:
        # For a function, the class name is "function" and the config is the function's name.
        callee = str(part.get("config") if class_name == "function" else class_name)
        # Keras gives the module "builtins" even to its own functions, such as relu. That module is
        # therefore allowed, except for the names of Python's real builtins.
        names = {callee, str(part.get("registered_name"))} - {"None"}
        is_python_builtin = module == "builtins" and not names.isdisjoint(vars(builtins))
        if is_python_builtin or "." in callee or not _ALLOWED_MODULES.fullmatch(str(module)):
            return f"calls {module}.{callee}"
    for key in ("function", "cls_symbol"):
        if isinstance(part.get(key), str) and not _ALLOWED_FUNCTIONS.fullmatch(part[key]):
            return f"calls tf.{part[key]}"
    for key in ("attr_name", "method_name"):
        if str(part.get(key)).startswith("_"):
            return f"uses the attribute {part[key]}"
    node = part.get("node_def")
    if isinstance(node, dict) and _FORBIDDEN_OPERATIONS.search(str(node.get("op"))):
        return f"has the operation {node['op']}"
    return None
