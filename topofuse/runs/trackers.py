"""--report-to: a run's figures in TensorBoard and in Weights & Biases, beside metrics.jsonl."""

import os
import uuid
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Protocol

from topofuse.common import files, json_files, ranks
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json

Point = tuple[int, dict[str, float]]  # a step, and its figures by name


class Tracker(Protocol):
    def start(self, so_far: Sequence[Point]) -> None:
        """Begin with the points up to the step that the run resumes from."""

    def add(self, point: Point) -> None: ...

    def close(self) -> None: ...


def point(group: str, row: Json) -> Point:
    """The numbers in a row of metrics.jsonl or validation.jsonl."""
    sections = {group: row} | {f"{group}/{kind}": scores for kind, scores in row.get("kinds", {}).items()}
    figures = {}
    for section, values in sections.items():
        for name, value in values.items():
            if isinstance(value, int | float) and name != "step":
                figures[f"{section}/{name}"] = value
    return row["step"], figures


class TensorBoard:
    def __init__(self, out: Path) -> None:
        self.folder = out / "tensorboard"
        self.writer: Any = None

    def start(self, so_far: Sequence[Point]) -> None:
        """The events are written anew, so that steps which a kill has undone leave no trace."""
        from torch.utils.tensorboard import SummaryWriter

        files.remove(self.folder)
        self.writer = SummaryWriter(self.folder, flush_secs=10)
        for earlier in so_far:
            self.add(earlier)

    def add(self, point: Point) -> None:
        step, figures = point
        for name, value in figures.items():
            self.writer.add_scalar(name, value, step)

    def close(self) -> None:
        self.writer.close()


class WeightsAndBiases:
    """One W&B run for one --out, however often it resumes. WANDB_PROJECT, WANDB_MODE and the like apply."""

    def __init__(self, out: Path, flags: Json) -> None:
        import wandb

        self.id_file = out / "wandb.json"
        self.is_new = not self.id_file.exists()
        try:
            self.run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "topofuse"),
                name=os.environ.get("WANDB_NAME", out.resolve().name),
                id=uuid.uuid4().hex[:8] if self.is_new else json_files.read_json(self.id_file)["id"],
                resume="allow",
                reinit="create_new",
                dir=out,
                config=flags,
            )
        except wandb.Error as error:
            raise UserError(f"--report-to wandb: {error}. To log without an account, set WANDB_MODE=offline") from error
        # W&B's own step cannot go back, as ours does on resuming.
        self.run.define_metric("*", step_metric="step")

    def start(self, so_far: Sequence[Point]) -> None:
        if self.is_new:
            for earlier in so_far:
                self.add(earlier)
            files.write_json(self.id_file, {"id": self.run.id})

    def add(self, point: Point) -> None:
        step, figures = point
        self.run.log({"step": step, **figures})

    def close(self) -> None:
        self.run.finish()


def connect(names: Collection[str] | None, out: Path, flags: Json) -> list[Tracker]:
    """The trackers of these names. Only rank 0 has any."""
    trackers: list[Tracker] = []
    if names and ranks.RANK == 0:
        if "tensorboard" in names:
            trackers.append(TensorBoard(out))
        if "wandb" in names:
            trackers.append(WeightsAndBiases(out, flags))
    return trackers
