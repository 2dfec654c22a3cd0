from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from topofuse.common.errors import UserError


def check_keys(where: object, missing: Collection[str], unexpected: Collection[str]) -> None:
    problems = [
        f"{kind} tensors {', '.join(sorted(keys)[:5])}" + (f" and {len(keys) - 5} more" if len(keys) > 5 else "")
        for kind, keys in (("missing", missing), ("unexpected", unexpected))
        if keys
    ]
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
    for path in dict.fromkeys(tensor.file for tensor in stored.values()):
        with open_tensors(path) as file:
            yield from ((name, file.get_tensor(tensor.key)) for name, tensor in stored.items() if tensor.file == path)


def index_tensors(files: Sequence[Path], rename: Callable[[str], str | None]) -> dict[str, StoredTensor]:
    """The tensors to which `rename` gives a name. Two keys may get one name only if they hold the same values."""
    index: dict[str, StoredTensor] = {}
    for path in files:
        with open_tensors(path) as file:
            for key in file.keys():  # noqa: SIM118 (not a dict)
                if (name := rename(key)) is None:
                    continue
                if name in index and not torch.equal(
                    dict(read_indexed({name: index[name]}))[name], file.get_tensor(key)
                ):
                    raise UserError(f"{path}: {key} and {index[name].key} are the same tensor with different values")
                index[name] = StoredTensor(path, key, tuple(file.get_slice(key).get_shape()))
    return index


def check_tensors(
    where: object,
    found: Mapping[str, torch.Tensor | StoredTensor],
    expected: Mapping[str, torch.Tensor],
    prefix: str = "",
) -> None:
    missing, unexpected = expected.keys() - found.keys(), found.keys() - expected.keys()
    check_keys(where, [prefix + key for key in missing], [prefix + key for key in unexpected])
    for key, tensor in expected.items():
        if tuple(found[key].shape) != tuple(tensor.shape):
            raise UserError(f"{where}: {prefix}{key} is {tuple(found[key].shape)}, and should be {tuple(tensor.shape)}")
