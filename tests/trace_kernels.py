"""Trace each kernel's Triton path as one graph, without a GPU: `python -m tests.trace_kernels`. Nothing is launched."""

from unittest import mock

import torch

from topofuse.kernels import dirichlet, scatter_add, window_merge


class Traced(Exception):
    pass


def launches(function, *inputs):
    """The Triton launches in the graph of both passes."""
    graphs = []

    def stop(graph, _):
        graphs.extend(module.graph for module in graph.modules() if isinstance(module, torch.fx.GraphModule))
        raise Traced

    try:
        torch.compile(function, fullgraph=True, backend=stop)(*inputs)
    except torch._dynamo.exc.BackendCompilerFailed as error:
        assert isinstance(error.inner_exception, Traced)
    return sum("triton_kernel_wrapper" in str(node.target) for graph in graphs for node in graph.nodes)


if __name__ == "__main__":
    hidden = torch.zeros(1, 6, 32, requires_grad=True)
    scene = torch.zeros(1, 4, 6), torch.zeros(1, 4, 3), torch.ones(1, 4, dtype=torch.bool)
    calls = {
        window_merge: (window_merge.window_merge, torch.zeros(1, 16, 8), torch.ones(8, requires_grad=True), (4, 4)),
        scatter_add: (
            scatter_add.masked_scatter_add,
            hidden,
            torch.zeros(4, 32, requires_grad=True),
            scene[1].new_ones(1, 6).bool(),
        ),
        dirichlet: (dirichlet.pooled_dirichlet_ratio, hidden, *scene),
    }
    for module, call in calls.items():
        with (
            mock.patch.object(module, "use_triton", lambda *_: True),
            mock.patch("torch.utils._triton.has_triton", lambda: True),
        ):
            print(call[0].__name__, launches(*call))
