"""Read tensors from safetensors files, and check their names and shapes against what a model expects."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from topofuse.common.errors import UserError


def _first_five(keys: Collection[str]) -> str:
    listed = ", ".join(sorted(keys)[:5])
    if len(keys) > 5:
        listed += f" and {len(keys) - 5} more"
    return listed


def check_keys(where: object, missing: Collection[str], unexpected: Collection[str]) -> None:
    """Refuse weights that have missing or unexpected tensors, and name some of each."""
    problems = []
    if missing:
        problems.append(f"missing tensors {_first_five(missing)}")
    if unexpected:
        problems.append(f"unexpected tensors {_first_five(unexpected)}")
    if problems:
        raise UserError(f"{where}: {'; '.join(problems)}")


def open_tensors(path: Path) -> Any:
    """A safetensors file whose tensors are read only when asked for."""
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise UserError(f"{path} is damaged: {error}") from error


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    with open_tensors(path) as file:
        return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (not a dict)


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that has not been read yet."""

    file: Path
    key: str
    shape: tuple[int, ...]


def read_indexed(stored: Mapping[str, StoredTensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """Read these tensors one at a time, each with its name. Every file is opened only once."""
    paths = dict.fromkeys(tensor.file for tensor in stored.values())
    for path in paths:
        with open_tensors(path) as file:
            for name, tensor in stored.items():
                if tensor.file == path:
                    yield name, file.get_tensor(tensor.key)


def _read_one(stored: StoredTensor) -> torch.Tensor:
    with open_tensors(stored.file) as file:
        return file.get_tensor(stored.key)


def index_tensors(files: Sequence[Path], rename: Callable[[str], str | None]) -> dict[str, StoredTensor]:
    """The tensors to which `rename` gives a name. Two keys may get one name only if they hold the same values."""
    index: dict[str, StoredTensor] = {}
    for path in files:
        with open_tensors(path) as file:
            for key in file.keys():  # noqa: SIM118 (not a dict)
                name = rename(key)
                if name is None:
                    continue
                earlier = index.get(name)
                if earlier and not torch.equal(_read_one(earlier), file.get_tensor(key)):
                    raise UserError(f"{path}: {key} and {earlier.key} are the same tensor with different values")
                shape = tuple(file.get_slice(key).get_shape())
                index[name] = StoredTensor(path, key, shape)
    return index


def check_tensors(
    where: object,
    found: Mapping[str, torch.Tensor | StoredTensor],
    expected: Mapping[str, torch.Tensor],
    prefix: str = "",
) -> None:
    """Refuse `found` unless it has the names and shapes of `expected`. An error puts `prefix` before each name."""
    missing = [prefix + key for key in expected if key not in found]
    unexpected = [prefix + key for key in found if key not in expected]
    check_keys(where, missing, unexpected)
    for key, tensor in expected.items():
        found_shape = tuple(found[key].shape)
        expected_shape = tuple(tensor.shape)
        if found_shape != expected_shape:
            raise UserError(f"{where}: {prefix}{key} is {found_shape}, and should be {expected_shape}")
