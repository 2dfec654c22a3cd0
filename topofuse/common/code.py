"""The user's own code: running a file that --code names, finding its classes, and a digest of it for the cache."""

import inspect
import linecache
import os
import sys
import time
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from topofuse.common import files
from topofuse.common.errors import UserError

# The versions of these stand for their code.
LIBRARIES = {*sys.stdlib_module_names, "numpy", "peft", "PIL", "torch", "torchvision", "transformers", "triton"}
MODULE_PREFIX = "topofuse_code_"
STARTED = time.time()
THIS_PROCESS = uuid.uuid4().hex


# --- --code FILE ---


def run_file(path: Path) -> str:
    """Run a file as a module, once for each version of its text. Returns the module's name."""
    if not path.is_file():
        raise UserError(f"--code {path} is not a file; give the Python file that defines the class")
    path = path.resolve()
    source = path.read_bytes()
    name = MODULE_PREFIX + files.digest(str(path), source)
    if name in sys.modules:
        return name

    module = ModuleType(name)
    module.__file__ = str(path)
    sys.modules[name] = module
    sys.path.insert(0, str(path.parent))  # it may import its neighbours, as it does when it runs as a script
    try:
        # Python's own import could take stale bytecode for a file that was edited within the second.
        exec(compile(source, path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        sys.path.remove(str(path.parent))
    return name


def subclasses(base: Any, code: Sequence[Path] = ()) -> list[Any]:
    """The classes under `base` that these files or the program itself define: the files' first, the newest first."""
    given = [run_file(path) for path in code]

    def below(parent: Any) -> list[Any]:
        return [cls for child in reversed(parent.__subclasses__()) for cls in (*below(child), child)]

    found = [cls for cls in below(base) if not inspect.isabstract(cls)]
    from_files = [cls for cls in found if cls.__module__ in given]
    # A file that was given for an earlier model does not count, so that the order of two loads does not matter.
    return from_files + [cls for cls in found if not is_from_file(cls)]


def is_from_file(cls: type) -> bool:
    return cls.__module__.startswith(MODULE_PREFIX)


def file_name(cls: type) -> str | None:
    """The name of the file that defines a class, without its folders. A notebook has none."""
    path = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return Path(path).name if path else None


# --- A digest, so that the cache misses once the code that computed an entry has changed ---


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


def code_digest(classes: Iterable[type]) -> str:
    """Covers the source of these classes, of their bases, and of the functions that their modules import by name."""
    bases = [base for each in classes for base in each.__mro__ if not _is_library(base)]
    parts: list[object] = []
    paths = []
    for cls in dict.fromkeys(bases):
        parts.append([cls.__qualname__, settings_of(cls)])
        members = list(vars(cls).values())
        module = sys.modules.get(cls.__module__)
        if path := getattr(module, "__file__", None):  # a notebook has none
            paths.append(path)
            members += vars(module).values()

        # A function may have been replaced at run time, so each counts by where it really stands.
        for function in map(inspect.unwrap, filter(inspect.isfunction, members)):
            generated = function.__code__.co_filename == "<string>"  # as a dataclass's methods are
            if not _is_library(function) and not generated:
                parts.append([function.__qualname__, function.__code__.co_firstlineno])
                paths.append(function.__code__.co_filename)

    for path in dict.fromkeys(paths):
        linecache.checkcache(path)
        source = linecache.getlines(path)
        parts.append(source)
        # Source that is missing, or was saved after this process began, may not be what runs. No other run shares it.
        if not source or (os.path.exists(path) and os.path.getmtime(path) > STARTED):
            parts.append(THIS_PROCESS)
    return files.digest(parts)
