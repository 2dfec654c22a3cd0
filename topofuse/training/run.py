"""Everything around a trainer's loop: the ranks, --out, the cache, resuming, validation and saving."""

import argparse
import json
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import islice
from types import TracebackType
from unittest import mock

import torch
from tqdm import tqdm

from topofuse import cli
from topofuse.cache import frozen_layers
from topofuse.cache.store import TensorCache
from topofuse.common import files, migrations, outputs, ranks, weights
from topofuse.common.devices import pick_dtype
from topofuse.common.errors import UserError
from topofuse.common.json_files import Json
from topofuse.data import conversations
from topofuse.data.conversations import TrainingRow
from topofuse.data.scenes import Question
from topofuse.geometry import Encoder
from topofuse.model import checkpoint, same_code
from topofuse.model.batch import Batch
from topofuse.model.inputs import Sample
from topofuse.model.spec import ModelSpec
from topofuse.model.vlm import Vlm
from topofuse.training import dry_run, loader, memory
from topofuse.training.checkpoints import RUN_MANIFEST, Checkpoints, Saving, merge
from topofuse.training.data import Conversations, Scenes, row_read_otherwise
from topofuse.training.loader import Step
from topofuse.training.log import TrainingLog, connect
from topofuse.training.optimizer import Optimizer, Schedule, check_zero2, learning_rate
from topofuse.training.tally import Tally
from topofuse.training.validation import Bases, collapse, validation_of

LossTerms = Callable[[Vlm, Batch, Step], dict[str, torch.Tensor]]


FEWEST_STEPS = 100  # in fewer, a run changes few answers
SMALLEST_BATCH = 4
MOST_EPOCHS = 3  # past these, a model learns a small set by heart


def fit_to_data(args: argparse.Namespace, rows: int) -> None:
    """Fill in the steps, the batch size and the warm-up. With enough rows they stay the paper's."""
    world = (args.dry_run and args.ranks) or ranks.WORLD
    paper_steps = cli.usual(args, "steps")  # None where the paper trains for one epoch
    if not cli.given(args, "--batch-size"):
        args.batch_size = math.ceil(args.batch_size / world) * world

    if not cli.given(args, "--steps"):
        samples = rows * (args.epochs or 1)
        if paper_steps and not args.epochs:
            samples = min(paper_steps * args.batch_size, MOST_EPOCHS * rows)

        # Too short a run first gets a smaller batch, which the ranks must divide, and then further epochs.
        if not cli.given(args, "--batch-size"):
            fitting = int(samples / FEWEST_STEPS) // world * world
            args.batch_size = min(args.batch_size, max(fitting, math.ceil(SMALLEST_BATCH / world) * world))
        args.steps = math.ceil(samples / args.batch_size)
        if not args.epochs:
            args.steps = min(max(args.steps, FEWEST_STEPS), max(MOST_EPOCHS * rows // args.batch_size, 1))

    if paper_steps and args.warmup >= 1 and not cli.given(args, "--warmup"):  # a fraction matches any length as it is
        args.warmup = min(args.warmup, math.ceil(args.warmup * args.steps / paper_steps))
    epochs = args.steps * args.batch_size / rows
    ranks.say(
        f"plan: {args.steps} steps of {args.batch_size} samples, {epochs:.2g} epochs of {rows} rows, at lr {args.lr:g}"
    )


class _Finished(Exception):
    """Leaves the `with` block of a run that has nothing left to train."""


def pass_budget(data: Conversations | Scenes) -> int:
    """The guessed tokens that a micro-batch is filled to: those of the row with most frames, which must fit anyway.

    It is 0, and rows run one by one, where a row does not tell how many frames it has, or how large they will be.
    """
    backbone = data.backbone
    if not (backbone.token_side == 1 or backbone.resize.scales):
        return 0
    if data.sampling.frames or any(isinstance(row.content, Question) for row in data.rows):
        return 0
    most = max(row.usual_frames for row in data.rows)
    return (most + 1) * conversations.USUAL_FRAME_TOKENS  # one frame's worth is allowed for the text


class Run:
    """`load` makes a sample of a row. `inputs` has a digest of each further input, by the name of its flag.

    `encoder` is the one that this run adds, and `bases` the layers whose map its validation measures.
    """

    def __init__(
        self,
        args: argparse.Namespace,
        spec: ModelSpec,
        data: Conversations | Scenes,
        load: Callable[[TrainingRow], Sample],
        encoder: Encoder | None = None,
        inputs: dict[str, str] | None = None,
        bases: Bases | None = None,
    ) -> None:
        self.args = args
        self.spec = spec
        self.data = data
        self.load = load
        self.encoder = encoder
        self.inputs = inputs or {}
        self.validation = validation_of(args, spec, data, bases or {})

        fit_to_data(args, len(data.rows))
        budget = min(pass_budget(data), args.max_tokens)
        self.batching = cli.fill(loader.Batching, argparse.Namespace(**vars(args), budget=budget))
        loader.check_batching(self.batching)

        # Ahead of claiming --out, from where later commands would take --merge again. A teacher is in no model.
        fused_with = spec.geometry or (encoder if getattr(args, "distill", None) is None else None)
        if args.merge and fused_with and fused_with.needs_depth:
            raise UserError(f"--merge: {checkpoint.NEEDS_DEPTH}")

    # --- --dry-run ---

    def rehearse(self, make_trainable: Callable[[Vlm], None], loss_terms: LossTerms) -> None:
        """Check every row, and trace the script's own loss on the longest. No weights are loaded."""
        if ranks.RANK > 0:
            return
        args = self.args
        lora = getattr(args, "lora", True)  # a script without the flag trains adapters alone
        setup = memory.on_a_gpu(self.batching, args.dtype, args.ranks, args.activation_checkpointing, lora)
        lengths = dry_run.check(self.data, self.batching, args.out, cli.record(args))

        def with_lora(model: Vlm, lora: bool) -> None:
            with mock.patch.object(args, "lora", lora, create=True):  # the estimate also tries what --lora would save
                make_trainable(model)

        def loss(model: Vlm, batch: Batch) -> torch.Tensor:
            return loss_terms(model, batch, loader.step_of(batch))["loss"]

        trainer = memory.Trainer(self.spec, with_lora, loss)
        dry_run.add_memory(args.out, memory.Estimator(trainer, lengths, self.load, self.batching), setup)

    # --- Beginning and ending ---

    def __enter__(self) -> "Run":
        """Join the ranks, and make --out the folder of this run or check that it is."""
        args = self.args
        with ExitStack() as stack:
            self.device = stack.enter_context(ranks.joined(args.device))
            args.dtype = pick_dtype(args.dtype, self.device)
            check_zero2()

            inputs = {"model": self.spec.digest(), **self.data.digests(), **self.inputs}
            if self.encoder:
                inputs |= {"geometry": self.encoder.weights.digest, "geometry.class": type(self.encoder).__name__}
            encoders = [encoder.weights for encoder in (self.spec.geometry, self.encoder) if encoder]
            located = weights.locations([self.spec.weights, *encoders], args.out)
            self.manifest = outputs.claim_together(args.out, RUN_MANIFEST, cli.record(args), inputs, located)
            self.joined = stack.pop_all()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> bool:
        """Write final/, and with --merge merged/."""
        if error and not isinstance(error, _Finished):
            return bool(self.joined.__exit__(kind, error, trace))
        with self.joined:
            if not error:
                self.checkpoints.finish(self.model, self.log.tally.by_source(self.data.left_out))
        if self.args.merge:
            merge(self.args.out, self.args.dtype, self.args.code)
        return True

    def _check_rows_read_alike(self) -> None:
        """A run that an earlier release began goes on, unless a correction since then has changed its rows."""
        flags = self.manifest["flags"]
        questions = [row.content for row in self.data.rows if isinstance(row.content, Question)]
        changes = []
        if migrations.began_before("0.3", self.manifest):
            for row in self.data.rows:
                if isinstance(row.content, str) and not conversations.is_llava_row(json.loads(row.content)):
                    changes.append(f"the row {row.id} is now read otherwise")
                    break
            if flags.get("baseline") == "shuffled" and any(question.clip.trajectory for question in questions):
                changes.append("its wrong map is now one for each scene, where it was one for each clip")
        inherits_map = self.spec.writes_map and flags.get("baseline") != "cogmap"
        if migrations.began_before("0.5", self.manifest) and inherits_map and questions:
            changes.append("its answers now begin with the map that its --model writes")
        if migrations.began_before("0.5", self.manifest):
            pools_objects = isinstance(self.data, Scenes) and self.data.pooling.pool != "tokens"
            if pools_objects and any(question.clip.has_structure for question in questions):
                changes.append("walls, floors and ceilings are no objects any more")
            checking = tqdm(self.data.rows, "checking rows", delay=5, leave=False)
            reasons = (row_read_otherwise(self.spec.backbone, row, self.data.sampling) for row in checking)
            changes += islice(filter(None, reasons), 1)
        if migrations.began_before("0.6", self.manifest):
            if self.batching.pack and not self._draws_as_logged():
                changes.append("rows with the same pixels now share a pack, whatever their source")
            if self.spec.geometry_control == "other" and self._has_joined_clips():
                changes.append("rows with the same pixels are now one scene, so the control draws others")
        if changes:
            raise migrations.read_otherwise(self.args.out, self.manifest, changes[0])

    def _has_joined_clips(self) -> bool:
        """Whether the rows of some clip differ in their source, or in how their marks are written."""
        written = set()
        for row in self.data.rows:
            if isinstance(row.content, str):
                marks = json.loads(row.content).get("spar_info")
                written.add((row.clip, row.source, str(marks)))
        return len(written) > len({clip for clip, _, _ in written})

    def _draws_as_logged(self) -> bool:
        dealer = loader.Dealer(self.data.rows, self.load, self.batching)
        logged = files.read_log(self.args.out / "metrics.jsonl")
        return all(step["samples"] == [row.id for row in dealer.drawn(step["step"])] for step in logged)

    def _check_media_unchanged(self) -> None:
        """Every step logs a mark of its rows' media, so a new run need not look at any of it beforehand."""
        out = self.args.out
        saved = [int(folder.name.removeprefix("step-")) for folder in checkpoint.checkpoints_of(out)]
        kept = self.args.steps if (out / "final").is_dir() else max(saved, default=0)
        logged = [step for step in files.read_log(out / "metrics.jsonl") if step["step"] <= kept] if kept else []
        marks = {
            name: mark for step in logged for name, mark in zip(step["samples"], step["media"], strict=True) if mark
        }
        by_clip = {row.clip: row for row in self.data.rows if row.id in marks}

        changed = []
        for row in tqdm(ranks.my_share(list(by_clip.values())), "checking media", delay=5, disable=ranks.RANK > 0):
            try:
                if conversations.media_mark(row) != marks[row.id]:
                    changed.append(row.id)
            except (UserError, OSError):  # it is gone
                changed.append(row.id)
        if changed := [name for of_rank in ranks.gather(changed) for name in of_rank]:
            problem = f"the media of {len(changed)} rows that it trained on has changed, such as {min(changed)}"
            raise UserError(f"--out {out} holds a different run ({problem}); put that back, or choose another folder")

    def start(self, make_trainable: Callable[[Vlm], None]) -> tuple[Vlm, Optimizer]:
        """The model and its optimiser, from the newest checkpoint if there is one. A finished run ends here."""
        args = self.args
        self._check_media_unchanged()
        if (args.out / "final").is_dir():
            if self.encoder:  # or an edited script would take another operator's result for its own
                model = memory.without_weights(self.spec, args.dtype)
                make_trainable(model)
                checkpoint.check_trained_by(model, args.out / "final")
            ranks.say(f"{args.out} has already finished")
            cli.no_effect(args, "--report-to --eval-data", "on a run that has finished")
            raise _Finished
        self._check_rows_read_alike()
        flags: Json = self.manifest["flags"]
        trackers = connect(args.report_to, args.out, flags)

        if args.no_frozen_cache:
            cache = TensorCache(memory_bytes=0)
        else:
            cache = TensorCache(args.cache_dir, args.cache_size, repeats_only=args.cache_repeats_only)
        self.model = model = checkpoint.load(self.spec, self.device, args.dtype, cache)
        torch.manual_seed(args.seed)
        make_trainable(model)
        self.spec.trained_on = self.spec.trained_on | ranks.first(lambda: self.data.places)
        if self.encoder:
            use = f"fusing by {type(model.fusion).__name__}" if model.fusion else "reading"
            ranks.say(f"{use}: {type(self.encoder).__name__} from {self.encoder.weights}")

        optimizer = Optimizer(model.start_training(args.activation_checkpointing), args.weight_decay)
        self.dealer = loader.Dealer(self.data.rows, self.load, self.batching, conversations.media_mark)
        tally = Tally(self.data.rows, self.dealer.draws(), args.max_skipped)
        self.log = TrainingLog(args.out, args.steps, tally, cache, trackers)
        self.checkpoints = Checkpoints(cli.fill(Saving, args), flags, optimizer, self.log)
        return model, optimizer

    # --- The loop ---

    def steps(self) -> Iterator[Step]:
        """The steps that are still to do."""
        model = self.model
        same_code.watch_hooks(model.stock)
        collate = frozen_layers.collator(model, self.args.max_tokens)
        done = self.checkpoints.resume(model)
        if not self.log.has_validated(done):
            self._validate(done)

        schedule = cli.fill(Schedule, self.args)
        for step in loader.steps(self.dealer, done, collate):
            step.lr = learning_rate(step.number, schedule)
            # The audit takes a few milliseconds, so it is kept for the first step and for those that are saved.
            model.audits = step.number in (done + 1, self.args.steps) or step.number % self.args.save_every == 0
            yield step

    def train(self, make_trainable: Callable[[Vlm], None], loss_terms: LossTerms) -> None:
        """The trainers' own loop and their --dry-run, for a recipe that changes neither."""
        if self.args.dry_run:
            self.rehearse(make_trainable, loss_terms)
            return
        with self:
            model, optimizer = self.start(make_trainable)
            for step in self.steps():
                for batch in step:
                    terms = loss_terms(model, batch, step)
                    optimizer.backward(terms["loss"], last=batch.is_last)
                    self.log.add(**terms)
                self.end_step(step, optimizer.step(step.lr))

    def end_step(self, step: Step, grad_norm: float) -> None:
        """Log a step that the optimiser has taken, and validate and save if those are due."""
        self.log.end_step(step, grad_norm)
        stop = self.checkpoints.must_stop(step.number)
        if not stop:  # a scheduler allows little time, so saving comes first, and the next command validates
            self._validate(step.number)
        self.checkpoints.save_if_due(step.number, self.model, stop)

    def _validate(self, step: int) -> None:
        if self.validation and (step % self.args.eval_every == 0 or step == self.args.steps):
            measured = self.validation.measure(self.model)
            self.log.add_validation(step, measured, warning=collapse(self.log.first_validation() or measured, measured))
