"""A trainer's output folder: the log, checkpoints that appear whole, and resuming from them."""

import argparse
import math
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path

import psutil
import torch
from torch import Tensor

from topofuse.common import files, ranks
from topofuse.common.errors import UserError, warn
from topofuse.common.json_files import Json
from topofuse.model.cache import GIB, Store
from topofuse.model.checkpoint import checkpoints
from topofuse.model.vlm import Vlm
from topofuse.reports import plots, tables
from topofuse.runs import outputs
from topofuse.runs.loader import Step
from topofuse.runs.optimizer import Optimizer
from topofuse.topology import validation


def _rewind(log: Path, step: int) -> list[Json]:
    rows = [row for row in files.read_log(log) if row["step"] <= step]
    if log.exists():
        files.write_rows(log, rows)
    return rows


def _set_aside(folder: Path, damage: str) -> None:
    aside = folder.with_name(f"damaged-{folder.name}")
    files.remove(aside)
    warn(f"a checkpoint is damaged ({damage}); it is now {folder.rename(aside)}, and its steps will be run again")


class Run:
    def __init__(self, args: argparse.Namespace, inputs: dict[str, str]) -> None:
        self.args, self.out = args, Path(args.out)
        self.manifest = outputs.claim_together("run.json", args, inputs)
        self.finished = (self.out / "final").is_dir()
        if self.finished:
            ranks.say(f"{self.out} has already finished")
        self.log_path = self.out / "metrics.jsonl"
        self.validation_path = self.out / "validation.jsonl"
        self.store, self.forecast_due = Store.of(args, plain=args.no_frozen_cache), True
        self.skipped = 0
        self.terminated = False
        self.seconds: list[float] = []
        self.clock = time.perf_counter()

    def resume(self, optimizer: Optimizer) -> int:
        """Load the newest sound checkpoint, if any, and drop what was logged after it. Returns the steps done."""
        done = 0
        for folder in reversed(ranks.first(lambda: checkpoints(self.out))):
            if damage := [*filter(None, ranks.gather(optimizer.damage(folder / "optimizer")))]:
                ranks.first(partial(_set_aside, folder, damage[0]))
                continue
            done = int(folder.name.removeprefix("step-"))
            optimizer.load(folder / "optimizer")
            ranks.say(f"resuming from {folder}")
            break
        ranks.barrier()
        ranks.first(self._prune)
        rows = ranks.first(lambda: _rewind(self.log_path, done))
        ranks.first(lambda: _rewind(self.validation_path, done or -1))
        self.skipped = sum(name in row["skipped"] for row in rows for name in row["samples"])
        kernels = "Triton kernels" if optimizer.parameters[0].is_cuda else "PyTorch reference kernels"
        ranks.say(
            f"training {sum(map(torch.numel, optimizer.parameters)):,} parameters in {self.args.dtype} with {kernels}"
            + (f", ZeRO-2 on {ranks.WORLD} ranks" if ranks.UNDER_TORCHRUN else "")
        )
        self.usual_handler = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "terminated", True))
        self.clock = time.perf_counter()
        return done

    def log(self, step: Step, terms: list[dict[str, Tensor]], lr: float, grad_norm: float, **more: int) -> None:
        """`terms` has this rank's loss terms for each micro-batch. The log gets their sums over the global batch."""
        mine = {name: sum(float(part[name]) for part in terms) for name in terms[0]}
        everyone = ranks.gather(mine)
        totals = {name: sum(part[name] for part in everyone) for name in mine}
        if not math.isfinite(totals["loss"] + grad_norm):
            raise UserError(f"step {step.number}: the loss or gradient is not finite, on {', '.join(step.ids)}")

        self.seconds = [*self.seconds[-49:], time.perf_counter() - self.clock]
        self.clock = time.perf_counter()
        left = round(sum(self.seconds) / len(self.seconds) * (self.args.steps - step.number))
        on_gpu = torch.cuda.is_initialized()
        memory = (torch.cuda.max_memory_allocated() if on_gpu else psutil.Process().memory_info().rss) / 2**30
        speed = step.tokens / self.seconds[-1]
        self.skipped += sum(name in step.skipped for name in step.ids)
        if ranks.RANK == 0:
            row = {"step": step.number, **totals, "lr": lr, "grad_norm": grad_norm, "tokens": step.tokens, **more}
            pace = {"tokens_per_second": round(speed, 1), "memory_gib": round(memory, 2), "seconds_left": left}
            files.append_row(self.log_path, row | pace | {"samples": step.ids, "skipped": step.skipped})
            for name, reason in step.skipped.items():
                warn(f"skipped {name}: {reason}")
        losses = "  ".join(f"{name} {value:.4f}" for name, value in totals.items())
        ranks.say(
            f"step {step.number}/{self.args.steps}  {losses}  lr {lr:.1e}  grad norm {grad_norm:.2f}  "
            f"{speed:.0f} tokens/s  {memory:.1f} GiB  {timedelta(seconds=left)} left"
        )
        self._forecast(step)
        # Judged on at least 100 samples, so that one bad row at the start does not end a long run.
        drawn = min(self.args.steps * len(step.ids), max(step.number * len(step.ids), 100))
        if self.skipped > self.args.max_skipped * drawn:
            raise UserError(
                f"{self.skipped} samples skipped, over --max-skipped {self.args.max_skipped}; see {self.log_path}"
            )

    def _forecast(self, step: Step) -> None:
        """What the cache will need, from the first step that adds to it."""
        if self.forecast_due and self.store.folder and self.store.added and step.share:
            self.forecast_due, need = False, self.store.added / step.share / GIB
            over = ", and what does not fit is computed each time" * (need > self.args.cache_size)
            ranks.say(f"--cache-dir will need about {need:.3g} GiB; --cache-size is {self.args.cache_size:g}{over}")

    def log_validation(self, step: int, measured: Json) -> None:
        if ranks.RANK == 0:
            warning = validation.collapse([*files.read_log(self.validation_path), measured][0], measured)
            files.append_row(self.validation_path, {"step": step, **measured, "warning": warning})
            values = "  ".join(f"{name} {tables.cell(measured[name])}" for name in ("accuracy", *validation.METRICS))
            print(f"step {step}, held out:  {values}", flush=True)
            for message in filter(None, [warning, *(f"left out {k}: {v}" for k, v in measured["skipped"].items())]):
                warn(message)
        self.clock, self.store.added = time.perf_counter(), 0

    @contextmanager
    def _saving(self, folder: Path, model: Vlm) -> Iterator[Path]:
        """Rank 0 writes the model, every rank may add files, and then the folder gets its name."""
        scratch = folder.with_name(files.PARTIAL + folder.name)
        try:
            with files.writing(folder):
                if ranks.RANK == 0:
                    logs = [files.read_log(path) for path in (self.log_path, self.validation_path)]
                    plots.training_curves(logs[0], logs[1], self.out / "curves.png")
                    model.save(scratch, self.manifest["flags"])
                    files.sync(*scratch.rglob("*"), self.out / "run.json", self.log_path, self.validation_path)
                ranks.barrier()
                yield scratch
        except UserError:
            shutil.rmtree(scratch, ignore_errors=True)  # frees the disk; another rank may be doing the same
            raise
        ranks.barrier()
        ranks.first(lambda: scratch.rename(folder))

    def _prune(self) -> None:
        for old in checkpoints(self.out)[: -self.args.keep]:  # renamed first, so that none is ever half there
            files.remove(old.rename(old.with_name(files.PARTIAL + old.name)))

    def checkpoint_if_due(self, step: int, model: Vlm, optimizer: Optimizer) -> None:
        """Every --save-every steps, and after SIGTERM to any rank, which then ends the run."""
        stop = any(ranks.gather(self.terminated)) and step < self.args.steps
        if stop or step % self.args.save_every == 0:
            with self._saving(self.out / "checkpoints" / f"step-{step:07}", model) as folder:
                optimizer.save(folder / "optimizer")
            ranks.first(self._prune)
        if stop:
            ranks.say(f"SIGTERM: saved step {step}; the same command carries on")
            sys.exit(128 + signal.SIGTERM)

    def finish(self, model: Vlm) -> None:
        with self._saving(self.out / "final", model):
            pass
        signal.signal(signal.SIGTERM, self.usual_handler)
        ranks.say(f"saved {self.out / 'final'}; {self.skipped} samples skipped; curves in {self.out / 'curves.png'}")
