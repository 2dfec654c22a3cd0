"""Compile every kernel for one GPU generation, without a GPU: `python -m tests.compile_kernels 90`.

The real launchers run at the papers' sizes, so the kernels are specialised as they would be in training.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from topofuse.kernels import dirichlet, scatter_add, window_merge


def compile_all(capability):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    compiled, run = [], triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        name = f"{self.fn.__module__.split('.')[-1]}.{self.fn.__name__}"
        compiled.append((name, run(self, *args, grid=grid, warmup=True, **kwargs)))

    triton.JITFunction.run = compile_only
    for dtype, n, tau in ((torch.bfloat16, 8, None), (torch.float16, 1, 1.0), (torch.float32, 64, None)):
        tokens = torch.zeros(2, 5 + 24 * 32, 2048, dtype=dtype, requires_grad=dtype != torch.bfloat16)
        weight = torch.zeros(2048, dtype=dtype, requires_grad=True)
        hidden, geometry = (torch.zeros(s, dtype=dtype, requires_grad=True) for s in ((1, 500, 3584), (384, 3584)))
        scene = torch.zeros(1, n, 500), torch.zeros(1, n, 3), torch.ones(1, n, dtype=torch.bool)
        for out in (
            window_merge._WindowMerge.apply(tokens, weight, None, 24, 32, 2, 5, 1e-6, False),
            window_merge._WindowMerge.apply(tokens, weight, weight, 24, 32, 2, 5, 1e-6, True),
            scatter_add._ScatterAdd.apply(hidden, geometry, torch.ones(1, 500, dtype=torch.bool)),
            dirichlet._PooledRatio.apply(hidden, *scene, torch.zeros(3584, 23), tau),
        ):
            out.backward(torch.ones_like(out))
    return compiled


def resources(kernel):
    """From the binary: registers, bytes of stack (where spills go), and whether it has 128-bit loads."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    wide = re.search(r"ld\.global\S*\.(v4\.[bf]32|v2\.b64)|cp\.async\S*global.*0x10", kernel.asm["ptx"])
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": sum(map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", usage))),
        "loads_128_bits": bool(wide),
    }


if __name__ == "__main__":
    for name, kernel in compile_all(int(sys.argv[1])):
        assert kernel.asm["cubin"] and f"sm_{sys.argv[1]}" in kernel.asm["ptx"]
        print(json.dumps({"kernel": name, **resources(kernel)}))
