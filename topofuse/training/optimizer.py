"""AdamW on float32 master weights: in this process under plain python, sharded by DeepSpeed ZeRO-2 under torchrun."""

import importlib.util
import math
import os
import pickle
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from topofuse.common import files, ranks
from topofuse.common.errors import UserError
from topofuse.kernels.dispatch import triton_runs_on

MAX_GRAD_NORM = 1.0
BUCKET = 2 * 10**8  # gradients that ZeRO-2 sends at once


@dataclass(frozen=True)
class Schedule:
    lr: float  # the peak
    steps: int
    warmup: float  # steps of linear warm-up; below 1, a fraction of `steps`
    schedule: str  # after the warm-up: constant, or cosine to zero


def learning_rate(step: int, plan: Schedule) -> float:
    """For a step from 1 to `plan.steps`."""
    warmup = math.ceil(plan.warmup * plan.steps if plan.warmup < 1 else plan.warmup)
    if step <= warmup:
        return plan.lr * step / warmup
    if plan.schedule == "constant":
        return plan.lr
    return plan.lr * (1 + math.cos(math.pi * (step - 1 - warmup) / (plan.steps - warmup))) / 2


def check_zero2() -> None:
    """To be called before any weights load."""
    if ranks.UNDER_TORCHRUN and not importlib.util.find_spec("deepspeed"):
        raise UserError("training under torchrun needs DeepSpeed; `pip install deepspeed`, or use plain python")


class Optimizer:
    """A step descends the SUM of the losses given to `backward`, over micro-batches and over ranks.

    So the caller divides each term by its count in the whole global batch, and the result cannot depend on how that
    batch was split.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], weight_decay: float) -> None:
        self.parameters = list(parameters)
        self.masters: list[Tensor] = []
        for parameter in self.parameters:
            # ZeRO-2 makes its own masters. In float32 a parameter is its own master.
            needs_copy = not ranks.UNDER_TORCHRUN and parameter.dtype != torch.float32
            self.masters.append(parameter.detach().float() if needs_copy else parameter)
        groups = [
            {"params": [p for p in self.masters if p.ndim > 1], "weight_decay": weight_decay},
            {"params": [p for p in self.masters if p.ndim <= 1], "weight_decay": 0.0},  # biases and norms
        ]
        self.adam = torch.optim.AdamW([group for group in groups if group["params"]], betas=(0.9, 0.999), fused=True)
        self.engine: Any = self._zero2() if ranks.UNDER_TORCHRUN else None

    def describe(self) -> str:
        count = sum(parameter.numel() for parameter in self.parameters)
        dtype = str(self.parameters[0].dtype).removeprefix("torch.")
        kernels = "Triton kernels" if triton_runs_on(self.parameters[0].device) else "PyTorch reference kernels"
        sharding = f", ZeRO-2 on {ranks.WORLD} ranks" if self.engine else ""
        return f"training {count:,} parameters in {dtype} with {kernels}{sharding}"

    def _zero2(self) -> Any:
        os.environ.setdefault("DS_ACCELERATOR", self.parameters[0].device.type)
        import deepspeed

        # On a CPU DeepSpeed would first compile a shared-memory extension, for minutes. Gloo serves without it.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        config = {
            "train_micro_batch_size_per_gpu": 1,  # only for DeepSpeed's own sample counter
            "gradient_clipping": MAX_GRAD_NORM,
            "bf16": {"enabled": self.parameters[0].dtype == torch.bfloat16},
            "data_types": {"grad_accum_dtype": "fp32"},
            "communication_data_type": "fp32",  # or the ranks' gradients would be summed in bf16
            "zero_optimization": {
                "stage": 2,
                "reduce_bucket_size": min(sum(map(torch.numel, self.parameters)), BUCKET),
                "use_multi_rank_bucket_allreduce": False,  # each gradient goes to its owner, and not to every rank
                "overlap_comm": self.parameters[0].is_cuda,
            },
            "zero_allow_untested_optimizer": True,
        }
        # DeepSpeed casts and broadcasts all of the module it is given. It gets only what trains, which keeps frozen
        # weights off the network and rotary frequencies in float32.
        engine = deepspeed.initialize(model=nn.ParameterList(self.parameters), optimizer=self.adam, config=config)[0]
        engine.optimizer.check_grad_overflow = True  # the config has no such setting for float32
        ranks.extend_timeout(engine.data_parallel_group)
        return engine

    def backward(self, loss: Tensor, last: bool) -> None:
        """`last` is whether `step` comes next."""
        if self.engine:
            self.engine.set_gradient_accumulation_boundary(last)
            self.engine.backward(loss * ranks.WORLD, scale_wrt_gas=False)  # DeepSpeed averages over ranks
            return
        loss.backward()
        for parameter, master in zip(self.parameters, self.masters, strict=True):
            if master is not parameter and parameter.grad is not None:  # accumulate in float32
                master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
                parameter.grad = None

    def step(self, lr: float) -> float:
        """Clip and update. Returns the gradient norm before clipping; if that is not finite, nothing is updated."""
        for group in self.adam.param_groups:
            group["lr"] = lr
        if self.engine:
            self.engine.step()
            return math.nan if self.engine.optimizer.overflow else float(self.engine.get_global_grad_norm())
        norm = float(nn.utils.clip_grad_norm_(self.masters, MAX_GRAD_NORM))
        if math.isfinite(norm):
            self.adam.step()
            self._publish()
        self.adam.zero_grad()
        return norm

    @torch.no_grad()
    def _publish(self) -> None:
        """Copy the masters into the weights that the model runs on."""
        if self.engine:
            self.engine.optimizer.update_lp_params()
        for parameter, master in zip(self.parameters, self.masters, strict=True):
            if master is not parameter:
                parameter.copy_(master)

    def _shard(self) -> list[Tensor]:
        """What AdamW updates here: all masters, or under ZeRO-2 this rank's slice of them."""
        return [tensor.detach() for group in self.adam.param_groups for tensor in group["params"]]

    def _file(self, folder: Path) -> Path:
        return folder / (f"zero2-rank{ranks.RANK}-of-{ranks.WORLD}.pt" if self.engine else "plain.pt")

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        with self._file(folder).open("wb") as file:
            try:
                torch.save({"masters": self._shard(), "adam": self.adam.state_dict()}, file)
            except RuntimeError as error:  # PyTorch's own complaint hides the system's
                raise error.__context__ or error from None
        files.sync(self._file(folder))

    def _check_launch(self, folder: Path) -> None:
        """The state is split by rank, so only the same kind of launch can read it."""
        shards = sorted(folder.glob("zero2-*-of-*.pt"))
        world = int(shards[0].stem.rpartition("-")[2]) if shards else None
        written = shards or (folder / "plain.pt").exists()
        if written and world != (ranks.WORLD if self.engine else None):
            how = f"under torchrun with {world} ranks" if world else "under plain python"
            raise UserError(f"{folder} was written {how}, and is split accordingly; resume the run the same way")

    def damage(self, folder: Path) -> str | None:
        """What is wrong with this rank's file, if anything. torch.load does not look at its checksums."""
        self._check_launch(folder)
        path = self._file(folder)
        try:
            with zipfile.ZipFile(path) as archive:
                return f"{path} fails its checksum" if archive.testzip() else None
        except (FileNotFoundError, zipfile.BadZipFile, EOFError, ValueError, NotImplementedError) as error:
            return f"{path}: {error}"

    def load(self, folder: Path) -> None:
        try:
            state = torch.load(self._file(folder), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise UserError(f"{self._file(folder)} holds more than tensors, so no trainer here wrote it") from error
        if [tensor.shape for tensor in self._shard()] != [saved.shape for saved in state["masters"]]:
            raise UserError(f"{folder} is of a run that trained other parameters; give the changed one a new --out")
        for tensor, saved in zip(self._shard(), state["masters"], strict=True):
            tensor.copy_(saved)
        self.adam.load_state_dict(state["adam"])
        self._publish()
