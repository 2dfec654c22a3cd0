"""What a part of the benchmark runs on.

cpu   the real SmolVLM and DINOv2, in float32
gpu   the papers' models at full size with random weights, in bf16
tiny  the code of `gpu` on toy sizes and any device; its figures mean nothing
"""

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

from bench import random_models
from topofuse.common import outputs

T = TypeVar("T")


def words(**flags: object) -> list[str]:
    """Keyword arguments as a command line."""
    line = []
    for name, value in flags.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        line += [f"--{name.replace('_', '-')}", *map(str, values)]
    return line


def script(command: str, **flags: object) -> None:
    name, *subcommand = command.split()
    with outputs.HELD:
        importlib.import_module(name).main([*subcommand, *words(**flags)])


@dataclass(frozen=True)
class Setting:
    name: str
    device: torch.device
    scratch: Path

    def pick(self, cpu: T, gpu: T, tiny: T) -> T:
        return {"cpu": cpu, "gpu": gpu, "tiny": tiny}[self.name]

    @property
    def dtype(self) -> str:
        return "bfloat16" if self.device.type == "cuda" else "float32"

    @property
    def tolerance(self) -> float:
        return 0.05 if self.dtype == "bfloat16" else 1e-3

    def model(self, on_gpu: str) -> str:
        if self.name == "cpu":
            return "HuggingFaceTB/SmolVLM-256M-Instruct"
        return random_models.save_vlm(on_gpu, self.scratch / "model", self.name == "gpu", self.device)

    def geometry(self) -> str:
        if self.name == "cpu":
            return "facebook/dinov2-small"
        return random_models.save_vggt(self.scratch / "vggt", self.name == "gpu", self.device)

    def scenes(self, training: int, frames: int, questions: int, trajectories: int = 1) -> Path:
        total = training + max(training // 9, 1)  # a tenth is held out
        script(
            "render_scenes", out=self.scratch / "data", scenes=total, frames=frames, questions=questions,
            trajectories=trajectories, objects=[6, 8], size=self.pick(448, 448, 168),
        )  # fmt: skip
        return self.scratch / "data"
