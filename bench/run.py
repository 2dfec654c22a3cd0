"""Measure topofuse beside its baselines, check that their outputs agree, and write the figures down.

Each part runs in a process of its own. Its rows replace the older ones in bench/results/SETTING.json and in
docs/speed.md, if the hardware and versions are the same; otherwise the file starts afresh.

    make bench
    python -m bench.run --parts kernels vggt
"""

import argparse
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from bench import answering, host, mix, operators, qwen, report, scaling, training
from bench.peers import lmms, trl_sft
from bench.setting import Setting, words
from topofuse import cli
from topofuse.common import files, json_files
from topofuse.common.devices import pick_device
from topofuse.common.json_files import Json
from topofuse.reports import tables


def video(setting: Setting) -> dict[str, Json]:
    from bench import long_video  # a GPU's environment need not have PyAV

    return long_video.video(setting)


ROOT = Path(__file__).parent.parent
ANYWHERE = {
    "mix": mix.mix,
    "packed_qwen35": mix.packed_qwen35,
    "evaluation": answering.evaluation,
    "dirichlet": training.dirichlet,
    "fusion": training.fusion,
    "ten_questions": training.ten_questions,
    "linear_attention": qwen.linear_attention,
    "lengths": qwen.lengths,
}
GPU_ONLY = {
    "long_sample": training.long_sample,
    "paper_run": training.paper_run,
    "vggt": operators.vggt,
    "kernels": operators.kernels,
}
CPU_ONLY = {
    "scaling": scaling.scaling,
    "prefix_memory": qwen.prefix_memory,
    "pixels": host.pixels,
    "video": video,
    "folder": host.folder,
    "rows": host.rows,
}
PEERS = {"lmms_eval": lmms.lmms_eval, "trl": trl_sft.trl}  # on a CPU; each installs an environment of several GB
PARTS = ANYWHERE | GPU_ONLY | CPU_ONLY | PEERS


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name()
    listing = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", listing.read_text() if listing.exists() else "")
    return f"{named[1] if named else platform.machine()}, {torch.get_num_threads()} threads"


def measure(part: str, setting: str, device: torch.device, path: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        rows = PARTS[part](Setting(setting, device, Path(scratch)))
    machine = {"format": files.FORMAT, "hardware": hardware(device), "versions": files.versions()}
    older = json_files.read_json(path) if path.exists() else {}
    kept = older["rows"] if machine.items() <= older.items() else {}
    files.write_json(path, machine | {"rows": kept | rows})


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="default: all that the device has targets for")
    parser.add_argument("--tiny", action="store_true", help="only try the GPU's code, at toy sizes on any device")
    parser.add_argument("--out", type=Path, help="folder for the JSON, in place of bench/results and the docs")
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if args.tiny and not args.out:
        parser.error("--tiny needs --out")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    device = pick_device("auto")
    setting = "tiny" if args.tiny else "gpu" if device.type == "cuda" else "cpu"
    parts = args.parts or list(ANYWHERE | (CPU_ONLY | PEERS if setting == "cpu" else GPU_ONLY))
    if setting == "cpu" and set(parts) & set(GPU_ONLY):
        sys.exit(f"error: {', '.join(GPU_ONLY)} need a GPU, or --tiny")
    path = (args.out or ROOT / "bench/results") / f"{setting}.json"
    if args.in_process:
        for part in parts:
            measure(part, setting, device, path)
        return

    failed = []
    for part in parts:
        print(f"\n=== {part} ===", flush=True)
        command = [sys.executable, "-m", "bench.run", "--in-process", *words(parts=part, out=path.parent.resolve())]
        if args.tiny:
            command.append("--tiny")
        if subprocess.run(command, cwd=ROOT).returncode:
            failed.append(part)
    table = report.markdown(setting, json_files.read_json(path) if path.exists() else {})
    print(f"\n{table}\nFigures: {path}")
    if not args.out:
        tables.fill_block(ROOT / "docs/speed.md", setting, table)
    if failed:
        sys.exit(f"error: these parts failed, and their rows were left as they were: {', '.join(failed)}")


if __name__ == "__main__":
    cli.run(main)
