"""Each kernel and its reference against float64 maths written from the papers' equations.

They run on CUDA where there is one, and under the Triton interpreter elsewhere.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from topofuse.kernels.dirichlet import pooled_dirichlet_ratio
from topofuse.kernels.dispatch import HAS_TRITON
from topofuse.kernels.scatter_add import masked_scatter_add
from topofuse.kernels.window_merge import window_merge

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROOT = Path(__file__).parent.parent
# Relative error of a whole tensor. The interpreter truncates to bf16 where a GPU rounds: one unit in the last place.
TOLERANCE = {torch.float32: 3e-6, torch.float16: 2**-10, torch.bfloat16: 2**-7}

needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
dtypes = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
layouts = pytest.mark.parametrize("layout", ["transposed", "sliced", "expanded"])


@pytest.fixture(params=["torch", pytest.param("triton", marks=needs_triton)])
def backend(request):
    torch.manual_seed(0)
    return request.param


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def strided(tensor, layout):
    """A tensor of the same shape that is not contiguous."""
    if layout == "transposed":
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)
    if layout == "expanded":
        return tensor[:1].expand(tensor.shape)
    larger = tensor.new_zeros([2 * size + 1 for size in tensor.shape])
    return larger[(slice(1, None, 2),) * tensor.ndim].copy_(tensor)


def assert_close(actual, exact):
    assert actual.shape == exact.shape
    assert (actual.double().cpu() - exact).norm() <= TOLERANCE[actual.dtype] * exact.norm()


def check(kernel, maths, inputs, upstream=None):
    """Compare the value and every gradient; inputs and the incoming gradient must come back unchanged."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    exact_leaves = [tensor.detach().double().cpu().requires_grad_() for tensor in inputs]
    out, exact = kernel(*leaves), maths(*exact_leaves)
    assert_close(out, exact)
    grad = randn(*out.shape, dtype=out.dtype)
    if upstream == "expanded":  # what .sum() sends back
        grad = out.new_ones(()).expand(out.shape)
    elif upstream:
        grad = strided(grad, upstream)
    exact_grad = grad.double().cpu()
    grads = torch.autograd.grad(out, leaves, grad)
    exact_grads = torch.autograd.grad(exact, exact_leaves, exact_grad, materialize_grads=True)
    for leaf, exact_leaf, actual, expected in zip(leaves, exact_leaves, grads, exact_grads, strict=True):
        assert actual.dtype == leaf.dtype
        assert_close(actual, expected)
        torch.testing.assert_close(leaf.double().cpu(), exact_leaf, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(grad.double().cpu(), exact_grad)
    return out, grads


# --- window_merge ---


def check_merge(backend, tokens, weight, grid, s=2, skip=0, eps=1e-6, upstream=None):
    h, w = grid

    def maths(tokens, weight):
        rows = []
        for f, r, c in itertools.product(range(len(tokens)), range(h // s), range(w // s)):
            patches = [tokens[f, skip + (r * s + i) * w + c * s + j] for i in range(s) for j in range(s)]
            rows.append(torch.cat([weight * x / (x.square().mean() + eps).sqrt() for x in patches]))
        return torch.stack(rows)

    def kernel(tokens, weight):
        return window_merge(tokens, weight, grid, merge=s, skip=skip, eps=eps, backend=backend)

    return check(kernel, maths, [tokens, weight], upstream)


@dtypes
@pytest.mark.parametrize(
    "frames, grid, s, skip, width",
    [(2, (5, 7), 2, 5, 37), (1, (3, 4), 3, 0, 64), (3, (1, 2), 1, 1, 3), (1, (2, 3), 2, 1, 4099)]
)  # fmt: skip
def test_merge_equals_float64(backend, dtype, frames, grid, s, skip, width):
    tokens = randn(frames, skip + grid[0] * grid[1], width, dtype=dtype)
    check_merge(backend, tokens, randn(width, dtype=dtype), grid, s, skip)


@dtypes
@pytest.mark.parametrize("layout", [None, "sliced"])
@pytest.mark.parametrize("frames, grid, skip, width", [(2, (5, 7), 5, 37), (1, (2, 2), 0, 64), (1, (2, 3), 1, 4099)])
def test_merge_with_layer_norm_equals_float64(backend, dtype, layout, frames, grid, skip, width):
    h, w = grid

    def maths(tokens, weight, bias):
        normed = torch.nn.functional.layer_norm(tokens, (width,), weight, bias, 1e-6)
        cells = itertools.product(range(frames), range(h // 2), range(w // 2), range(2), range(2))
        return torch.stack([normed[f, skip + (2 * r + i) * w + 2 * c + j] for f, r, c, i, j in cells]).view(
            -1, 4 * width
        )

    def kernel(tokens, weight, bias):
        return window_merge(tokens, weight, grid, skip=skip, backend=backend, norm="layer", bias=bias)

    inputs = [randn(frames, skip + h * w, width, dtype=dtype) + 3, randn(width, dtype=dtype), randn(width, dtype=dtype)]
    check(kernel, maths, [strided(tensor, layout) for tensor in inputs] if layout else inputs, layout)


def test_layer_norm_survives_a_large_mean_and_needs_no_bias(backend):
    tokens = randn(1, 4, 48) + 1000
    out = window_merge(tokens, torch.ones_like(tokens[0, 0]), (2, 2), backend=backend, norm="layer")
    expected = torch.nn.functional.layer_norm(tokens.double(), (48,), eps=1e-6).view(1, -1)
    torch.testing.assert_close(out.double(), expected, atol=2e-3, rtol=0)
    for wrong in (dict(norm="batch"), dict(bias=randn(47))):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            window_merge(tokens, randn(48), (2, 2), backend=backend, **wrong)


@layouts
def test_merge_strided(backend, layout):
    check_merge(backend, strided(randn(2, 13, 9), layout), strided(randn(9), layout), (3, 4), skip=1, upstream=layout)


@dtypes
def test_merge_with_a_common_offset_and_a_float32_weight(backend, dtype):
    check_merge(backend, (randn(1, 8, 50) + 200 * randn(50)).to(dtype), randn(50), (2, 4))


@pytest.mark.parametrize("eps", [0.0, 0.5])
def test_merge_uses_eps(backend, eps):
    check_merge(backend, randn(1, 10, 8), randn(8), (3, 3), skip=1, eps=eps)


def test_merge_of_frozen_tokens_gives_the_same_weight_gradient(backend):
    tokens, weight = randn(2, 17, 12), randn(12).requires_grad_()
    _, (_, expected) = check_merge(backend, tokens, weight, (4, 4), skip=1, upstream="expanded")
    window_merge(tokens, weight, (4, 4), skip=1, backend=backend).sum().backward()
    assert torch.equal(weight.grad, expected)


@pytest.mark.parametrize("frames, grid", [(0, (2, 2)), (2, (1, 4))])
def test_merge_without_a_whole_window(backend, frames, grid):
    tokens, weight = randn(frames, 4, 6).requires_grad_(), randn(6).requires_grad_()
    out = window_merge(tokens, weight, grid, backend=backend)
    out.sum().backward()
    assert out.shape == (0, 24) and not weight.grad.any() and not tokens.grad.any()


# --- masked_scatter_add ---


def check_scatter(backend, hidden, geometry, mask, upstream=None):
    def maths(hidden, geometry):
        out = hidden.clone()
        for row, (b, t) in zip(geometry, mask.nonzero().tolist(), strict=False):
            out[b, t] += row
        return out

    out, _ = check(lambda h, g: masked_scatter_add(h, g, mask, backend=backend), maths, [hidden, geometry], upstream)
    assert out.dtype == hidden.dtype and torch.equal(out[~mask], hidden[~mask])


@dtypes
@pytest.mark.parametrize("shape", [(3, 11, 37), (1, 1, 1), (1, 3, 4099)])
@pytest.mark.parametrize("share", [0.0, 0.5, 1.0])
def test_scatter_equals_float64(backend, dtype, shape, share):
    mask = torch.rand(shape[:2]).to(DEVICE) < share
    check_scatter(backend, randn(*shape, dtype=dtype), randn(int(mask.sum()), shape[2], dtype=dtype), mask)


@layouts
def test_scatter_strided(backend, layout):
    mask = strided(randn(3, 7) > 0, layout)
    check_scatter(backend, strided(randn(3, 7, 9), layout), strided(randn(int(mask.sum()), 9), layout), mask, layout)


@dtypes
def test_scatter_with_a_common_offset_and_float32_geometry(backend, dtype):
    mask = randn(2, 9) > 0
    check_scatter(backend, (randn(2, 9, 20) + 200 * randn(20)).to(dtype), randn(int(mask.sum()), 20), mask)


@pytest.mark.parametrize("rows", [1, 4, 9])
def test_scatter_stays_in_bounds_when_the_counts_differ(backend, rows):
    mask = torch.tensor([[True, False, True], [False, True, False]], device=DEVICE)
    check_scatter(backend, randn(2, 3, 5), randn(rows, 5), mask)


# --- pooled_dirichlet_ratio ---


def scenes(batch, n, length, axes=3):
    """Sparse pooling weights whose rows sum to one, coordinates, and all objects valid."""
    weights = torch.rand(batch, n, length) * (torch.rand(batch, n, length) < 2 / length)
    weights.scatter_(2, torch.rand(batch, length).argsort()[:, :n, None], 1.0)
    valid = torch.ones(batch, n, dtype=torch.bool, device=DEVICE)
    return (weights / weights.sum(2, keepdim=True)).to(DEVICE), 2 * randn(batch, n, axes), valid


def orthonormal(width, rank):
    return torch.linalg.qr(randn(width, rank)).Q


def check_ratio(backend, hidden, weights, coords, valid, basis=None, tau=None, upstream=None):
    def maths(hidden):
        ratios = []
        for h, w, x, keep in zip(hidden, weights.double().cpu(), coords.double().cpu(), valid.cpu(), strict=True):
            if keep.sum() < 3:
                ratios.append(h[:0].sum())
                continue
            used = w[keep].any(0)
            z, x = w[keep][:, used] @ h[used], x[keep]
            if basis is not None:
                z = z - z @ basis.double().cpu() @ basis.double().cpu().T
            i, j = torch.triu_indices(len(z), len(z), 1)
            distance, apart = (x[i] - x[j]).norm(dim=1), (z[i] - z[j]).square().sum(1)
            width = max(statistics.median(distance.tolist()) / 2 if tau is None else tau, 1e-6)
            ratios.append(2 * (torch.exp(-(distance**2) / (2 * width**2)) * apart).sum() / (2 * apart.sum() + 1e-8))
        return torch.stack(ratios)

    def kernel(hidden):
        return pooled_dirichlet_ratio(hidden, weights, coords, valid, basis=basis, tau=tau, backend=backend)

    out, (grad,) = check(kernel, maths, [hidden], upstream)
    assert out.dtype == torch.float32
    return out, grad


@dtypes
@pytest.mark.parametrize(
    "batch, n, length, width, axes, rank, tau",
    [(2, 5, 71, 37, 3, 9, None), (1, 4, 9, 200, 2, 0, None), (2, 3, 33, 3, 3, 1, 1.5), (1, 17, 40, 70, 3, 23, None),
     (1, 64, 70, 16, 2, 0, None), (2, 4, 20, 650, 3, 40, None)],
)  # fmt: skip
def test_ratio_equals_float64(backend, dtype, batch, n, length, width, axes, rank, tau):
    basis = orthonormal(width, rank) if rank else None
    check_ratio(backend, randn(batch, length, width, dtype=dtype), *scenes(batch, n, length, axes), basis, tau)


def test_ratio_of_a_long_sample_in_which_half_the_tokens_have_weight(backend):
    _, coords, valid = scenes(2, 5, 1100)
    owner = torch.randint(10, (2, 1, 1100), device=DEVICE)
    weights = (owner == torch.arange(5, device=DEVICE)[:, None]).float()
    check_ratio(backend, randn(2, 1100, 24), weights / weights.sum(2, keepdim=True), coords, valid, orthonormal(24, 3))


@dtypes
@pytest.mark.parametrize("rank", [0, 9])
def test_ratio_with_a_common_offset_200_times_the_spread(backend, dtype, rank):
    hidden = (randn(2, 50, 96) + 200 * randn(96)).to(dtype)
    check_ratio(backend, hidden, *scenes(2, 6, 50), orthonormal(96, rank))


@dtypes
def test_ratio_with_weights_and_basis_in_the_dtype_of_hidden(backend, dtype):
    """Rounding leaves the rows no longer summing to one, and the basis no longer orthonormal."""
    weights, coords, valid = scenes(2, 6, 30)
    hidden = (randn(2, 30, 40) + 200).to(dtype)
    check_ratio(backend, hidden, weights.to(dtype), coords.to(dtype), valid, orthonormal(40, 5).to(dtype))


@layouts
def test_ratio_strided(backend, layout):
    inputs = [strided(tensor, layout) for tensor in (randn(2, 20, 24), *scenes(2, 5, 20), orthonormal(24, 3))]
    check_ratio(backend, *inputs, upstream=layout)


def test_ratio_ignores_invalid_objects_and_tokens_without_weight(backend):
    weights, coords, valid = scenes(4, 6, 70)
    valid[0, 1::3], valid[1, 2:], valid[2] = False, False, False
    unread = ~(weights * valid[..., None]).any(1)
    hidden = randn(4, 70, 20).masked_fill(unread[..., None], torch.nan)
    weights[~valid], coords[~valid] = torch.nan, torch.nan
    out, grad = check_ratio(backend, hidden, weights, coords, valid, orthonormal(20, 4))
    assert (out > 0).tolist() == [True, False, False, True]
    assert not grad[unread].any() and not grad[1:3].any()


def test_ratio_with_empty_masks(backend):
    weights, coords, valid = scenes(2, 4, 12)
    weights[0], weights[1, 2] = 0, 0
    out, grad = check_ratio(backend, randn(2, 12, 8) + 3, weights, coords, valid)
    assert out[0] == 0 and not grad[0].any()


@pytest.mark.parametrize("xs", [[0, 1, 2, 3], [0, 1, 3, 7], [0, 0, 0, 0, 5]], ids=["ties", "even", "zero"])
def test_ratio_takes_the_true_median(backend, xs):
    weights, _, valid = scenes(1, len(xs), 12)
    check_ratio(backend, randn(1, 12, 8), weights, torch.tensor([[[x, 0.0] for x in xs]], device=DEVICE), valid)


def test_ratio_stays_float32_under_autocast(backend):
    inputs = (randn(1, 20, 16), *scenes(1, 5, 20))
    expected = pooled_dirichlet_ratio(*inputs, backend=backend)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert torch.equal(pooled_dirichlet_ratio(*inputs, backend=backend), expected)


@pytest.mark.slow
def test_descent_on_the_ratio_finds_the_second_laplacian_eigenvector(backend):
    x = torch.tensor([[-3, 0.2], [-2, -0.6], [-0.7, 0.5], [0.4, -0.3], [1.9, 0.6], [3.1, -0.2]], dtype=torch.float64)
    tau = statistics.median(torch.pdist(x).tolist()) / 2
    graph = torch.exp(-torch.cdist(x, x).square() / (2 * tau**2)).fill_diagonal_(0)
    values, vectors = torch.linalg.eigh(graph.sum(1).diag() - graph)

    free = randn(1, 6, 8).requires_grad_()
    scene = [tensor[None].to(DEVICE) for tensor in (torch.eye(6), x.float(), torch.ones(6, dtype=torch.bool))]
    optimizer, history = torch.optim.SGD([free], lr=30.0), []
    for _ in range(60):
        optimizer.zero_grad()
        ratio = pooled_dirichlet_ratio(free, *scene, backend=backend).sum()
        ratio.backward()
        optimizer.step()
        history.append(ratio.item())

    assert history[-1] < history[0] / 2
    assert history[-1] == pytest.approx(values[1].item() / 6, rel=0.01)  # the least that R can be
    z = free.detach()[0].double().cpu()
    assert abs(torch.linalg.svd(z - z.mean(0)).U[:, 0] @ vectors[:, 1]) > 0.999


# --- all three ---


def test_offsets_past_2_to_the_31(backend):
    """Few rows, far apart. The gaps are never touched, so on a CPU they take no memory."""
    storage = torch.empty(2**31 + 2**12, dtype=torch.float16, device=DEVICE)
    for strides in ((2**30, 16, 1), (16, 2**30 // 3 * 2 + 8, 1), (4, 1, 2**31 // 15 + 1)):
        far = storage.as_strided((3, 4, 16), strides).copy_(randn(3, 4, 16))
        check_merge(backend, far, randn(16), (2, 2))
        check_scatter(backend, far, randn(12, 16), torch.ones(3, 4, dtype=torch.bool, device=DEVICE))
        check_ratio(backend, far, *scenes(3, 4, 4))


@needs_cuda
@pytest.mark.parametrize("kernel", ["merge", "scatter", "ratio"])
def test_dense_rows_past_element_2_to_the_31(kernel):
    big = torch.randn(2**31 // (64 * 2048) + 1, 64, 2048, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    weight, geometry, scene = randn(2048), randn(64, 2048), scenes(1, 5, 64)

    def run(x, backend):
        if kernel == "merge":
            return window_merge(x, weight, (8, 8), backend=backend)[-16:]
        if kernel == "ratio":
            return pooled_dirichlet_ratio(x, *(t.expand(len(x), *t.shape[1:]) for t in scene), backend=backend)[-1:]
        mask = torch.arange(len(x), device="cuda")[:, None].expand(-1, 64) == len(x) - 1
        return masked_scatter_add(x, geometry, mask, backend=backend)[-1:]

    last = big[-1:].detach().float().requires_grad_()
    out, expected = run(big, "triton"), run(last, "torch")
    grad = torch.randn_like(out)
    out.backward(grad)
    expected.backward(grad.float())
    assert_close(out, expected.double().cpu())
    assert_close(big.grad[-1:], last.grad.double().cpu())


@needs_cuda
def test_the_host_never_waits(backend):
    hidden, weight, geometry = randn(2, 16, 32).requires_grad_(), randn(32), randn(32, 32).requires_grad_()
    mask, scene, basis = torch.ones(2, 16, dtype=torch.bool, device="cuda"), scenes(2, 5, 16), orthonormal(32, 3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        window_merge(hidden, weight, (4, 4), backend=backend).sum().backward()
        masked_scatter_add(hidden, geometry, mask, backend=backend).sum().backward()
        pooled_dirichlet_ratio(hidden, *scene, basis=basis, backend=backend).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert hidden.grad.isfinite().all()


@pytest.mark.parametrize(
    "call",
    [
        lambda: window_merge(randn(1, 5, 4), randn(4), (2, 2)),
        lambda: window_merge(randn(1, 4, 4), randn(5), (2, 2)),
        lambda: window_merge(randn(4, 4), randn(4), (2, 2)),
        lambda: window_merge(randn(1, 4, 4), randn(4), (2, 2), merge=0),
        lambda: window_merge(randn(1, 4, 4), randn(4), (2, 2), backend="cuda"),
        lambda: window_merge(randn(1, 4, 4).long(), randn(4), (2, 2)),
        lambda: masked_scatter_add(randn(1, 4, 4), randn(2, 5), randn(1, 4) > 0),
        lambda: masked_scatter_add(randn(1, 4, 4), randn(2, 4), randn(1, 4)),
        lambda: masked_scatter_add(randn(1, 4, 4), randn(2, 4), randn(4, 1) > 0),
        lambda: pooled_dirichlet_ratio(randn(1, 70, 4), *scenes(1, 65, 70)),
        lambda: pooled_dirichlet_ratio(randn(1, 9, 4), *scenes(1, 3, 8)),
        lambda: pooled_dirichlet_ratio(randn(1, 8, 4), *scenes(1, 3, 8, axes=4)),
        lambda: pooled_dirichlet_ratio(randn(1, 8, 4), *scenes(1, 3, 8), basis=randn(5, 2)),
        lambda: pooled_dirichlet_ratio(randn(1, 8, 4), *scenes(1, 3, 8), tau=-1.0),
    ],
)
def test_bad_arguments_raise(call):
    with pytest.raises(ValueError):
        call()


def python(*arguments, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"} | variables
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@needs_triton
@pytest.mark.parametrize("capability", ["80", "90"])
@pytest.mark.slow
def test_every_kernel_compiles_with_wide_loads_and_no_spill(capability, tmp_path):
    printed = python("-m", "tests.compile_kernels", capability, TRITON_CACHE_DIR=str(tmp_path))
    compiled = [json.loads(line) for line in printed.splitlines()]
    assert not [row for row in compiled if row["spilled"]]
    # These two read no hidden state: one reads the objects' weights, and the other a few partial sums.
    narrow = {row["kernel"] for row in compiled if not row["loads_128_bits"]}
    assert narrow <= {"dirichlet._list_kernel", "dirichlet._ratio_kernel"}
    assert {row["kernel"] for row in compiled} == {
        "window_merge._forward_kernel", "window_merge._backward_kernel",
        "scatter_add._forward_kernel", "scatter_add._backward_kernel",
        "dirichlet._pool_kernel", "dirichlet._remove_basis_kernel", "dirichlet._ratio_kernel",
        "dirichlet._list_kernel", "dirichlet._backward_kernel",
    }  # fmt: skip


@pytest.mark.slow
def test_the_references_work_where_triton_is_not_installed():
    code = """if True:
        import sys, torch
        sys.modules["triton"] = None
        from topofuse.kernels import dirichlet, scatter_add, window_merge
        print(window_merge.window_merge(torch.ones(1, 4, 2), torch.ones(2), (2, 2)).sum().round().item())"""
    assert python("-c", code).strip() == "8.0"


@needs_triton
@pytest.mark.slow
def test_torch_compiles_each_kernel_into_one_graph_with_both_its_passes():
    launches = dict(line.split() for line in python("-m", "tests.trace_kernels").splitlines())
    assert launches == {"window_merge": "2", "masked_scatter_add": "2", "pooled_dirichlet_ratio": "5"}
