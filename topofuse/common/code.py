"""A digest of code, so that the cache misses once the code that computed an entry has been changed."""

import inspect
import linecache
import sys
from collections.abc import Iterable
from types import CodeType

from topofuse.common import files

# The versions of these stand for their code.
LIBRARIES = {*sys.stdlib_module_names, "numpy", "peft", "PIL", "torch", "torchvision", "transformers", "triton"}


def settings_of(owner: object) -> dict[str, str]:
    """The attributes of a class or an instance that are plain numbers or text, or lists of them."""
    settings = {}
    for name, value in vars(owner).items():
        parts = value if isinstance(value, tuple | list) else [value]
        if not name.startswith("__") and all(isinstance(part, int | float | str) for part in parts):
            settings[name] = repr(value)
    return settings


def _is_library(thing: object) -> bool:
    module = getattr(thing, "__module__", None) or ""
    return module.partition(".")[0] in LIBRARIES


def _bytecode(code: CodeType) -> list[object]:
    """What a function does, without where it stands."""
    parts: list[object] = [code.co_code.hex(), code.co_names]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            parts.append(_bytecode(constant))
        elif isinstance(constant, frozenset):  # its order differs between processes
            parts.append(sorted(map(repr, constant)))
        else:
            parts.append(repr(constant))
    return parts


def code_digest(classes: Iterable[type]) -> str:
    """Covers these classes, their bases, and the functions that their modules define or import by name.

    Files are read whole, for their constants. Bytecode is read too, for functions that were replaced at run time.
    """
    found = [base for cls in classes for base in cls.__mro__ if not _is_library(base)]
    parts: list[object] = []
    paths = []
    for cls in dict.fromkeys(found):
        parts.append([cls.__qualname__, settings_of(cls)])
        members = list(vars(cls).values())
        module = sys.modules.get(cls.__module__)
        if path := getattr(module, "__file__", None):  # a notebook has none
            paths.append(path)
            members += vars(module).values()
        for member in members:
            if not inspect.isfunction(member):
                continue
            function = inspect.unwrap(member)
            if inspect.isfunction(function) and not _is_library(function):
                parts.append(_bytecode(function.__code__))
                paths.append(function.__code__.co_filename)
    for path in dict.fromkeys(paths):
        linecache.checkcache(path)
        parts.append(linecache.getlines(path))
    return files.digest(parts)
