"""VGGT and the three kernels, each alone."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from bench import baselines
from bench.setting import Setting
from bench.timing import Watch, difference, row, watching
from topofuse.common.json_files import Json
from topofuse.geometry import three_depths
from topofuse.kernels.dirichlet import pooled_dirichlet_ratio
from topofuse.kernels.scatter_add import masked_scatter_add
from topofuse.kernels.window_merge import window_merge
from topofuse.vggt import load_vggt


def vggt(setting: Setting) -> dict[str, Json]:
    """The baseline is the same module used as the published code uses its own: float32 weights under autocast, and
    every layer's output kept."""
    folder, device = setting.geometry(), setting.device
    images = torch.rand(setting.pick((), (32, 3, 392, 518), (2, 3, 28, 42)), device=device)
    watches, outputs = [], []
    if device.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(True)  # as the encoder has it in a run
    for plain in (False, True):
        with watching(device) as watch, torch.autocast(device.type, torch.bfloat16, enabled=plain):
            model = load_vggt(folder, device=device, dtype=torch.float32 if plain else torch.bfloat16)
            wanted = three_depths(model.sizes.depth)
            run = partial(model, images, range(model.sizes.depth) if plain else wanted)
            outputs.append([x.cpu() for i, x in enumerate(run()) if not plain or i in wanted])
            for _ in range(setting.pick(0, 7, 2)):
                watch.time(run)
        watches.append(watch)
        del model, run
    return {"vggt": row(watches[0], watches[1], difference(*outputs), 0.05)}


def as_graph(run: Callable[[], None]) -> Callable[[], None]:
    """The same GPU work as one CUDA graph, which the host starts with one call."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # a capture must follow a warm-up on another stream
        run()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        run()
    return graph.replay


def repeated(setting: Setting, action: Callable[[], object]) -> Watch:
    """At these sizes the host takes longer to launch a kernel than the GPU to run it, so a graph of calls is timed."""
    calls = setting.pick(0, 50, 1)

    def run() -> None:
        for _ in range(calls):
            action()

    with watching(setting.device) as watch:
        replay = as_graph(run) if setting.device.type == "cuda" else run
        replay()
        for _ in range(setting.pick(0, 15, 1)):
            watch.time(replay, calls)
    return watch


def against_torch(
    setting: Setting, ours: Callable[..., Tensor], eager: Callable[..., Tensor], inputs: Sequence[Tensor], moved: int
) -> Json:
    """Forward and backward. `moved` is the bytes that must be read and written, for the share of a copy's bandwidth."""
    leaves, upstream = [x for x in inputs if x.requires_grad], torch.randn_like(eager(*inputs))

    def both_ways(function: Callable[..., Tensor]) -> list[Tensor]:
        out = function(*inputs)
        return [out.detach(), *torch.autograd.grad(out, leaves, upstream)]

    compiled = torch.compile(eager, backend=setting.pick("", "inductor", "eager"))
    mine, plain, fast = (repeated(setting, partial(both_ways, function)) for function in (ours, eager, compiled))
    more = {"compiled": fast.summary(), "ratio_to_compiled": fast.summary()["median"] / mine.summary()["median"]}
    if moved:
        source, target = torch.empty(2, moved // 2, dtype=torch.uint8, device=setting.device)
        copy = repeated(setting, lambda: target.copy_(source))
        more["share_of_copy"] = copy.summary()["median"] / mine.summary()["median"]
    return row(mine, plain, difference(both_ways(ours), both_ways(eager)), setting.tolerance, **more)


def kernels(setting: Setting) -> dict[str, Json]:
    def random(*shape: int) -> Tensor:
        return torch.randn(shape, device=setting.device, dtype=getattr(torch, setting.dtype))

    torch.manual_seed(0)
    frames, grid, channels = setting.pick((0, (0, 0), 0), (32, (24, 32), 2048), (2, (2, 4), 16))
    tokens, weight = random(frames, 5 + grid[0] * grid[1], channels), random(channels).requires_grad_()
    rows, cells = {}, grid[0] * grid[1] // 4
    rows["window_merge"] = against_torch(
        setting, partial(window_merge, grid=grid, skip=5), partial(baselines.window_merge, grid=grid, skip=5),
        [tokens, weight], 4 * tokens[:, 5:].nbytes,  # x and y, then x and dy; the encoder is frozen
    )  # fmt: skip

    width, place = setting.pick(0, 2560, 16), torch.arange(frames * (cells + 2) + 60, device=setting.device)
    mask = ((place % (cells + 2) >= 2) & (place < frames * (cells + 2)))[None]
    hidden, geometry = random(1, len(place), width).requires_grad_(), random(frames * cells, width).requires_grad_()
    # A CUDA graph cannot hold an operation that makes the host wait, as a mask does. The baseline is given indices.
    indices = mask[0].nonzero()[:, 0]
    rows["masked_scatter_add"] = against_torch(
        setting, masked_scatter_add, lambda x, rows, _: x.index_add(1, indices, rows[None]), [hidden, geometry, mask],
        2 * hidden.nbytes + 3 * geometry.nbytes,
    )  # fmt: skip

    # Qwen2.5-VL-7B on 16 frames: eight objects, each on one token in fifty.
    length, width, rank = setting.pick((0, 0, 0), (2100, 3584, 23), (100, 16, 2))
    weights = torch.eye(8, 50, device=setting.device).repeat(1, length // 50)
    weights, coords = weights / weights.sum(1, keepdim=True), random(8, 3).float()
    basis, valid = torch.linalg.qr(random(width, rank).float()).Q, weights.any(1)[None]
    rows["pooled_dirichlet_ratio"] = against_torch(
        setting, lambda x: pooled_dirichlet_ratio(x, weights[None], coords[None], valid, basis=basis),
        lambda x: baselines.dirichlet_ratio(x.squeeze(0), weights, coords, basis)[None],
        [random(1, length, width).requires_grad_()], 0,
    )  # fmt: skip
    return rows
