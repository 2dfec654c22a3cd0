"""The dry run's estimate of memory, beside the peak that the same command reaches on a CPU.

The peak is of the tensors in PyTorch's allocator over two real steps, as its profiler records them.

    python -m bench.memory
"""

import gc
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from bench.random_models import small_qwen35
from bench.setting import script
from topofuse.backbones import linear_attention
from topofuse.common import files
from topofuse.common.json_files import Json
from topofuse.reports import tables
from topofuse.training import loader

ROOT = Path(__file__).parent.parent
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def _live_bytes() -> int:
    gc.collect()
    storages = {}
    for thing in gc.get_objects():
        if issubclass(type(thing), torch.Tensor) and thing.device.type == "cpu":
            storages[thing.untyped_storage().data_ptr()] = thing.untyped_storage().nbytes()
    return sum(storages.values())


def measured_bytes(trainer: str, flags: Json) -> int:
    before = _live_bytes()
    peaks = []
    steps = loader.steps

    def watched(*args: Any) -> Iterator[loader.Step]:
        held = _live_bytes() - before
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            yield from steps(*args)
        events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        peaks.append(held + int(torch.tensor(changes).cumsum(0).max()))

    with mock.patch.object(loader, "steps", watched):
        script(trainer, **flags)
    return peaks[0]


def compare(trainer: str, out: Path, **flags: object) -> tuple[float, float]:
    """The estimated and the measured GB. The cache is off, since the estimate only allows for it."""
    flags = {"device": "cpu", "steps": 2, "workers": 0, "no_frozen_cache": True, "out": out} | flags
    with mock.patch.object(linear_attention, "GPU_CHUNK", linear_attention.CHUNK):  # as the run on the CPU has it
        script(trainer, dry_run=True, **flags)
    estimated = files.read_stored(out / "dry-run/report.json")["memory"]["tensors_gb"]
    return estimated, measured_bytes(trainer, flags) / 1e9


def main() -> None:
    table: list[list[object]] = [["Run", "Estimated GB", "Measured GB", "Error"]]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        script("render_scenes", out=scratch / "data", scenes=3, frames=8, trajectories=1, objects=[6, 8], questions=2)
        smolvlm = {"model": SMOLVLM, "data": scratch / "data", "frames": 2, "dtype": "bfloat16", "batch_size": 2}
        qwen = smolvlm | {"model": small_qwen35(scratch / "qwen"), "frames": 8, "geometry": "none"}
        shaping = {"no_basis": True, "lora_layers": "13-21", "threshold": 0.1, "eval_every": 0}
        keeping = {"no_activation_checkpointing": True}
        recomputing = {"activation_checkpointing": True}
        cases: dict[str, tuple[str, Json]] = {
            "SmolVLM, Dirichlet": ("train_dirichlet", smolvlm | shaping | keeping),
            "SmolVLM, fusion": ("train_fusion", smolvlm | recomputing | {"geometry": "facebook/dinov2-small"}),
            "Qwen3.5, LoRA": ("train_fusion", qwen | keeping | {"lora": True}),
            "The same, with checkpointing": ("train_fusion", qwen | recomputing | {"lora": True}),
            "Qwen3.5, whole decoder in float32": ("train_fusion", qwen | recomputing | {"dtype": "float32"}),
        }
        for number, (title, (trainer, flags)) in enumerate(cases.items()):
            estimated, measured = compare(trainer, scratch / str(number), **flags)
            table.append([title, f"{estimated:.2f}", f"{measured:.2f}", f"{estimated / measured - 1:+.0%}"])
    print(tables.markdown(table))
    tables.fill_block(ROOT / "docs/gpu.md", "memory", tables.markdown(table))


if __name__ == "__main__":
    main()
