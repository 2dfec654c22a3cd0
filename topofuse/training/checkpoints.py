"""A trainer's checkpoints: they appear whole or not at all, and the same command again resumes from the newest."""

import shutil
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from topofuse.common import files, ranks
from topofuse.common.errors import UserError, warn
from topofuse.common.json_files import Json
from topofuse.common.weights import read_tensors
from topofuse.model import checkpoint
from topofuse.model.vlm import Vlm
from topofuse.reports import model_card
from topofuse.training.log import TrainingLog
from topofuse.training.optimizer import Optimizer

RUN_MANIFEST = files.RUN_MANIFEST


@dataclass(frozen=True)
class Saving:
    out: Path
    steps: int
    save_every: int
    keep: int  # the newest checkpoints


def merge(out: Path, dtype: str, code: Sequence[Path] = ()) -> None:
    """--merge: write a finished run's model as a transformers model, unless that is there already."""
    merged = out / "merged"
    if ranks.RANK == 0 and not merged.exists():
        from topofuse import hf  # this imports every family's model code, and registers classes with transformers

        hf.export(out, merged, code, dtype=dtype)
        print(f"saved {merged}")


def _set_aside(folder: Path, damage: str) -> None:
    aside = folder.with_name(f"damaged-{folder.name}")
    files.remove(aside)
    folder.rename(aside)
    warn(f"a checkpoint is damaged ({damage}); it is now {aside}, and its steps will be run again")


class Checkpoints:
    def __init__(self, saving: Saving, flags: Json, optimizer: Optimizer, log: TrainingLog) -> None:
        self.saving = saving
        self.flags = flags
        self.optimizer = optimizer
        self.log = log
        self.terminated = False

    # --- Resuming ---

    def _newest_sound(self) -> Path | None:
        for folder in reversed(ranks.first(lambda: checkpoint.checkpoints_of(self.saving.out))):
            damages = [damage for damage in ranks.gather(self.optimizer.damage(folder / "optimizer")) if damage]
            if not damages:
                return folder
            ranks.first(partial(_set_aside, folder, damages[0]))
        return None

    def _check_what_trains(self, model: Vlm) -> None:
        """The model may have been changed since `start_training` listed its parameters."""
        model.check_trainable()
        optimised = {id(parameter) for parameter in self.optimizer.parameters}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and id(parameter) not in optimised:
                raise UserError(f"the optimiser lacks {name}; attach it in make_trainable, or freeze it")

    def resume(self, model: Vlm) -> int:
        """Load the newest sound checkpoint, if any, and drop what was logged after it. Returns the steps done."""
        self._check_what_trains(model)
        done = 0
        folder = self._newest_sound()
        if folder:
            checkpoint.check_trained_by(model, folder)

            # The optimiser holds the parameters, and not the buffers.
            if (folder / checkpoint.HEADS_FILE).exists():
                model.restore_heads(read_tensors(folder / checkpoint.HEADS_FILE))
            if model.fusion:
                model.fusion.load_state_dict(read_tensors(folder / checkpoint.FUSION_FILE))
            self.optimizer.load(folder / "optimizer")
            done = int(folder.name.removeprefix("step-"))
            ranks.say(f"resuming from {folder}")
        ranks.barrier()
        ranks.first(self._prune)
        self.log.rewind(done)
        ranks.say(self.optimizer.describe())
        self.usual_handler = signal.signal(signal.SIGTERM, self._on_sigterm)
        return done

    def _on_sigterm(self, *_: object) -> None:
        self.terminated = True

    # --- Saving ---

    @contextmanager
    def _writing(self, folder: Path, model: Vlm) -> Iterator[Path]:
        """Rank 0 writes the model, every rank may add files, and then the folder gets its name."""
        scratch = folder.with_name(files.PARTIAL + folder.name)
        try:
            with files.writing(folder):
                if ranks.RANK == 0:
                    self.log.flush()
                    checkpoint.save(model, scratch, self.flags)
                    files.sync(*scratch.rglob("*"), self.saving.out / RUN_MANIFEST)
                ranks.barrier()
                yield scratch
        except UserError:
            shutil.rmtree(scratch, ignore_errors=True)  # frees the disk; another rank may be doing the same
            raise
        ranks.barrier()
        ranks.first(lambda: scratch.rename(folder))

    def _prune(self) -> None:
        for old in checkpoint.checkpoints_of(self.saving.out)[: -self.saving.keep]:
            doomed = old.rename(old.with_name(files.PARTIAL + old.name))  # so that none is ever half there
            files.remove(doomed)

    def must_stop(self, step: int) -> bool:
        """Whether SIGTERM has reached any rank. After the last step, the run may as well finish."""
        return any(ranks.gather(self.terminated)) and step < self.saving.steps

    def save_if_due(self, step: int, model: Vlm, stop: bool) -> None:
        """Every `save_every` steps, and with `stop`, which then ends the run."""
        if stop or step % self.saving.save_every == 0:
            with self._writing(self.saving.out / "checkpoints" / f"step-{step:07}", model) as folder:
                self.optimizer.save(folder / "optimizer")
            ranks.first(self._prune)
        if stop:
            ranks.say(f"SIGTERM: saved step {step}; the same command carries on")
            self.log.close()
            sys.exit(128 + signal.SIGTERM)
        self.log.report()

    def finish(self, model: Vlm, counts: dict[str, dict[str, int]]) -> None:
        final = self.saving.out / "final"
        with self._writing(final, model) as folder:  # a finished run needs no optimiser state
            if ranks.RANK == 0:
                files.write_text(folder / checkpoint.CARD, model_card.of_run(model, self.flags, counts))
        self.log.close()
        signal.signal(signal.SIGTERM, self.usual_handler)
        ranks.say(f"saved {final}; {self.log.tally.summary()}; curves in {self.log.curves_path}")
