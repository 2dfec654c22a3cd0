"""A trainer's log: a row of metrics.jsonl and a printed line for each step, validation.jsonl, and their curves."""

import math
import os
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

import psutil
import torch
from torch import Tensor

from topofuse.cache.store import GIB, TensorCache
from topofuse.common import files, json_files, ranks
from topofuse.common.errors import UserError, warn
from topofuse.common.json_files import Json
from topofuse.reports import plots, tables
from topofuse.training.loader import Step
from topofuse.training.tally import Tally

# --- --report-to: the same figures in TensorBoard and in Weights & Biases ---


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
        self.out = out
        self.flags = flags
        self.run: Any = None

    def start(self, so_far: Sequence[Point]) -> None:
        import wandb

        id_file = self.out / "wandb.json"
        is_new = not id_file.exists()
        self.run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "topofuse"),
            name=os.environ.get("WANDB_NAME", files.last_name(self.out)),
            id=uuid.uuid4().hex[:8] if is_new else json_files.read_json(id_file)["id"],
            resume="allow",
            reinit="create_new",
            dir=self.out,
            config=self.flags | {"digests": files.read_stored(self.out / files.RUN_MANIFEST)["inputs"]},
            # W&B would also send the command line, the working folder and all that is printed, with their paths.
            settings=wandb.Settings(console="off", x_disable_meta=True, disable_git=True, save_code=False),
        )
        # W&B's own step cannot go back, as ours does on resuming.
        self.run.define_metric("*", step_metric="step")
        if is_new:
            for earlier in so_far:
                self.add(earlier)
            files.write_json(id_file, {"id": self.run.id})

    def add(self, point: Point) -> None:
        step, figures = point
        self.run.log({"step": step, **figures})

    def close(self) -> None:
        import wandb

        try:
            self.run.finish()
        except Exception:
            wandb.teardown()  # or W&B calls on its dead process again at exit, and prints a traceback
            raise


def connect(names: Collection[str] | None, out: Path, flags: Json) -> list[Tracker]:
    """The trackers of these names. Only rank 0 has any."""
    trackers: list[Tracker] = []
    if names and ranks.RANK == 0:
        if "tensorboard" in names:
            trackers.append(TensorBoard(out))
        if "wandb" in names:
            trackers.append(WeightsAndBiases(out, flags))
    return trackers


# --- The log ---


# The fields of a row that the log fills in itself. Every other field is a term or a count of the script's.
PLOTTED_FIELDS = ("grad_norm", "lr")
OTHER_FIELDS = (
    "step",
    "tokens",
    "tokens_per_second",
    "memory_gib",
    "seconds_left",
    "samples",
    "skipped",
    "left_out",
    "media",
)


def _memory_gib() -> float:
    """A GPU's peak, or the resident size of a run on the CPU. Adam starts CUDA even for that, and allocates nothing."""
    if torch.cuda.is_initialized() and torch.cuda.max_memory_allocated():
        return torch.cuda.max_memory_allocated() / GIB
    return psutil.Process().memory_info().rss / GIB


def _figures(rows: Sequence[Json], leave_out: Sequence[str]) -> list[str]:
    """The fields that hold a number in some row."""
    names = {}
    for row in rows:
        for name, value in row.items():
            if isinstance(value, int | float) and name not in leave_out:
                names[name] = True
    return list(names)


class TrainingLog:
    def __init__(
        self, out: Path, steps: int, tally: Tally, cache: TensorCache, trackers: Sequence[Tracker] = ()
    ) -> None:
        self.path = out / "metrics.jsonl"
        self.validation_path = out / "validation.jsonl"
        self.curves_path = out / "curves.png"
        self.steps = steps
        self.tally = tally
        self.cache = cache
        self.trackers = list(trackers)
        self.unreported: list[Point] = []
        self.forecast_due = True
        self.terms: dict[str, list[Tensor]] = defaultdict(list)  # of the current step's micro-batches
        self.recent_seconds: list[float] = []
        self.clock = time.perf_counter()

    def rewind(self, done: int) -> None:
        """Drop what was logged after the step that the run resumes from."""

        def keep_up_to(path: Path, step: int) -> list[Json]:
            rows = [row for row in files.read_log(path) if row["step"] <= step]
            if path.exists():
                files.write_rows(path, rows)
            return rows

        rows = ranks.first(lambda: keep_up_to(self.path, done))
        held_out = ranks.first(
            lambda: keep_up_to(self.validation_path, done or -1)
        )  # a fresh start measures step 0 again
        so_far = [point("train", row) for row in rows] + [point("held_out", row) for row in held_out]
        self._tell_trackers(lambda tracker: tracker.start(so_far))
        for row in rows:
            self.tally.add(row["samples"], row["skipped"], row["left_out"])
        self.clock = time.perf_counter()

    def _tell_trackers(self, tell: Callable[[Tracker], None]) -> None:
        """A tracker only repeats the log, so its failure must not end the run. SIGTERM also kills W&B's process."""
        for tracker in list(self.trackers):
            try:
                tell(tracker)
            except Exception as error:  # each has classes of its own
                self.trackers.remove(tracker)
                warn(f"{type(tracker).__name__} failed, and gets no more figures; {self.path} has them all: {error!r}")
                with suppress(Exception):
                    tracker.close()

    def _track(self, group: str, row: Json) -> None:
        self.unreported.append(point(group, row))

    def report(self) -> None:
        """Send the new figures on. A tracker may hang, so this comes after the step's checkpoint."""
        points, self.unreported = self.unreported, []

        def add(tracker: Tracker) -> None:
            for new in points:
                tracker.add(new)

        self._tell_trackers(add)

    def close(self) -> None:
        self.report()
        self._tell_trackers(lambda tracker: tracker.close())

    # --- A step ---

    def add(self, **terms: Tensor | float) -> None:
        """One micro-batch's loss and its terms. Each is summed over the global batch, printed, logged and plotted."""
        for name, value in terms.items():
            if name in PLOTTED_FIELDS or name in OTHER_FIELDS:
                raise UserError(f"a term cannot be called {name!r}, which the log uses itself")
            self.terms[name].append(torch.as_tensor(value).detach())

    def _take_totals(self) -> dict[str, float]:
        mine = {name: sum(value.item() for value in values) for name, values in self.terms.items()}
        self.terms.clear()
        totals: dict[str, float] = defaultdict(int)  # so that a count stays a whole number
        for part in ranks.gather(mine):
            for name, value in part.items():
                totals[name] += value
        return dict(totals)

    def _pace(self, step: Step) -> Json:
        now = time.perf_counter()
        self.recent_seconds = [*self.recent_seconds[-49:], now - self.clock]
        self.clock = now
        seconds_per_step = sum(self.recent_seconds) / len(self.recent_seconds)
        return {
            "tokens_per_second": round(step.tokens / self.recent_seconds[-1], 1),
            "memory_gib": round(_memory_gib(), 2),
            "seconds_left": round(seconds_per_step * (self.steps - step.number)),
        }

    def end_step(self, step: Step, grad_norm: float) -> None:
        """Log a step that the optimiser has taken."""
        totals = self._take_totals()
        if not math.isfinite(totals.get("loss", 0) + grad_norm):
            raise UserError(f"step {step.number}: the loss or gradient is not finite, on {', '.join(step.ids)}")

        pace = self._pace(step)
        outcomes = step.outcomes
        if ranks.RANK == 0:
            row = {"step": step.number, **totals, "lr": step.lr, "grad_norm": grad_norm, "tokens": step.tokens}
            drawn: Json = {"samples": step.ids, "skipped": outcomes.skipped, "left_out": outcomes.left_out}
            drawn["media"] = [outcomes.media.get(name) for name in step.ids]
            files.append_row(self.path, row | pace | drawn)
            self._track("train", row | pace)
            for name, reason in outcomes.skipped.items():
                warn(f"skipped {name}: {reason}")
        losses = "  ".join(f"{name} {value:.4f}" for name, value in totals.items() if isinstance(value, float))
        ranks.say(
            f"step {step.number}/{self.steps}  {losses}  lr {step.lr:.1e}  grad norm {grad_norm:.2f}  "
            f"{pace['tokens_per_second']:.0f} tokens/s  {pace['memory_gib']:.1f} GiB  "
            f"{timedelta(seconds=pace['seconds_left'])} left"
        )
        self._forecast_cache(step)
        self.tally.add(step.ids, outcomes.skipped, outcomes.left_out)

    def _forecast_cache(self, step: Step) -> None:
        """Say what the cache will need, judging by the first step that adds to it."""
        if not (self.forecast_due and self.cache.folder and self.cache.added and step.clip_fraction):
            return
        self.forecast_due = False
        need = self.cache.added / step.clip_fraction
        message = f"--cache-dir will need about {need / GIB:.3g} GiB; --cache-size is {self.cache.limit / GIB:g}"
        if need > self.cache.limit:
            message += ", and what does not fit is computed each time"
        ranks.say(message)

    # --- Validation ---

    def has_validated(self, step: int) -> bool:
        return ranks.first(lambda: any(row["step"] == step for row in files.read_log(self.validation_path)))

    def first_validation(self) -> Json | None:
        rows = files.read_log(self.validation_path) if ranks.RANK == 0 else []
        return rows[0] if rows else None

    def add_validation(self, step: int, measured: Json, warning: str | None = None) -> None:
        """Every number in `measured` is printed and plotted. It may list `kinds` of question, and `skipped` ids."""
        if ranks.RANK == 0:
            files.append_row(self.validation_path, {"step": step, **measured, "warning": warning})
            self._track("held_out", {"step": step, **measured})
            figures = [f"{name} {tables.cell(measured[name])}" for name in _figures([measured], ["questions"])]
            print(f"step {step}, held out:  {'  '.join(figures)}", flush=True)
            for kind, scores in measured.get("kinds", {}).items():
                print(f"  {kind}:  {'  '.join(f'{name} {tables.cell(value)}' for name, value in scores.items())}")
            if warning:
                warn(warning)
            for name, reason in measured.get("skipped", {}).items():
                warn(f"left out {name}: {reason}")
        # Neither the pace of the next step nor the cache's forecast should count this work.
        self.clock = time.perf_counter()
        self.cache.added = 0

    # --- With each checkpoint ---

    def flush(self) -> None:
        """Draw the curves, and wait until the logs are on the disk."""
        rows = files.read_log(self.path)
        held_out = files.read_log(self.validation_path)
        names = [*_figures(rows, OTHER_FIELDS + PLOTTED_FIELDS), *PLOTTED_FIELDS]
        panels = {name: (rows, name) for name in names}
        for name in _figures(held_out, ["step", "questions", "blind_floor"]):
            panels[f"held-out {name}"] = (held_out, name)
        plots.training_curves(panels, self.curves_path)
        files.sync(self.path, self.validation_path)
