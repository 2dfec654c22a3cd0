"""AdamW on float32 master weights: in this process under plain python, sharded by DeepSpeed ZeRO-2 under torchrun."""

import argparse
import math
import os
import pickle
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from topofuse.common import files, ranks
from topofuse.common.errors import UserError

MAX_GRAD_NORM = 1.0


def learning_rate(step: int, args: argparse.Namespace) -> float:
    """For step 1..args.steps: a linear warm-up (steps, or below 1 a share of them), then constant or cosine to zero."""
    warmup = math.ceil(args.warmup * args.steps if args.warmup < 1 else args.warmup)
    if step <= warmup:
        return args.lr * step / warmup
    if args.schedule == "constant":
        return args.lr
    return args.lr * (1 + math.cos(math.pi * (step - 1 - warmup) / (args.steps - warmup))) / 2


class Optimizer:
    """A step descends the SUM of the losses given to `backward`, over micro-batches and over ranks.

    So the caller divides each term by its count in the whole global batch, and the result cannot depend on how that
    batch was split.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], weight_decay: float) -> None:
        self.parameters = list(parameters)
        # ZeRO-2 makes its own masters. In float32 a parameter is its own master.
        self.masters = [
            p if ranks.UNDER_TORCHRUN or p.dtype == torch.float32 else p.detach().float() for p in parameters
        ]
        groups = [
            {"params": [p for p in self.masters if p.ndim > 1], "weight_decay": weight_decay},
            {"params": [p for p in self.masters if p.ndim <= 1], "weight_decay": 0.0},  # biases and norms
        ]
        self.adam = torch.optim.AdamW([group for group in groups if group["params"]], betas=(0.9, 0.999), fused=True)
        self.engine: Any = self._zero2() if ranks.UNDER_TORCHRUN else None

    def _zero2(self) -> Any:
        os.environ.setdefault("DS_ACCELERATOR", self.parameters[0].device.type)
        import deepspeed

        config = {
            "train_micro_batch_size_per_gpu": 1,  # only for DeepSpeed's own sample counter
            "gradient_clipping": MAX_GRAD_NORM,
            "bf16": {"enabled": self.parameters[0].dtype == torch.bfloat16},
            "data_types": {"grad_accum_dtype": "fp32"},
            "zero_optimization": {
                "stage": 2,
                "reduce_bucket_size": min(sum(map(torch.numel, self.parameters)), 2 * 10**8),
            },
            "zero_allow_untested_optimizer": True,
        }
        # DeepSpeed casts and broadcasts all of the module it is given. It gets only what trains, which keeps frozen
        # weights off the network and rotary frequencies in float32.
        engine = deepspeed.initialize(model=nn.ParameterList(self.parameters), optimizer=self.adam, config=config)[0]
        engine.optimizer.check_grad_overflow = True  # the config has no such setting for float32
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
        """Masters -> the weights that the model runs on."""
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

    def damage(self, folder: Path) -> str | None:
        """What is wrong with this rank's file, if anything. torch.load does not look at its checksums."""
        path, shards = self._file(folder), re.findall(r"-of-(\d+)", " ".join(p.name for p in folder.glob("zero2-*")))
        how = f"under torchrun with {shards[0]} ranks" if shards else "under plain python"
        if not path.exists() and any(folder.glob("*.pt")) and not (self.engine and shards[:1] == [str(ranks.WORLD)]):
            raise UserError(f"{folder} was written {how}, and is split accordingly; resume the run the same way")
        try:
            with zipfile.ZipFile(path) as archive:
                return archive.testzip() and f"{path} fails its checksum"
        except (FileNotFoundError, zipfile.BadZipFile, EOFError, ValueError, NotImplementedError) as error:
            return f"{path}: {error}"

    def load(self, folder: Path) -> None:
        try:
            state = torch.load(self._file(folder), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise UserError(f"{self._file(folder)} holds more than tensors, so no trainer here wrote it") from error
        for tensor, saved in zip(self._shard(), state["masters"], strict=True):
            tensor.copy_(saved)
        self.adam.load_state_dict(state["adam"])
        self._publish()
