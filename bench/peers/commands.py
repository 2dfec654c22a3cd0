"""The seconds and the peak memory of a whole command, from its start to its exit."""

import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from bench.peers.environments import ROOT
from bench.setting import words
from bench.timing import Watch

Command = Sequence[str | Path]
SAMPLE_SECONDS = 0.1
WORKERS_EVERY = 20  # samples; telling a worker's own pages from shared ones is slow enough to disturb the timing
LOG = "output.log"


def ours(command: str, **flags: object) -> Command:
    """One of topofuse's scripts, with keyword arguments as its flags."""
    name, *subcommand = command.split()
    return [sys.executable, ROOT / name, *subcommand, *words(device="cpu", dtype="float32", **flags)]


def _variables(folder: Path) -> dict[str, str]:
    """Both sides get the same threads, keep their bytecode, start with empty caches, and report to nobody."""
    variables = dict(os.environ)
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    variables.pop("PYTHONPATH", None)  # in a checkout, our evaluate.py would hide a package that lmms-eval imports
    threads = str(torch.get_num_threads())
    return variables | {
        "OMP_NUM_THREADS": threads,
        "MKL_NUM_THREADS": threads,
        "CUDA_VISIBLE_DEVICES": "",
        "HF_DATASETS_CACHE": str(folder / "datasets"),
        "HF_MODULES_CACHE": str(folder / "modules"),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "WANDB_MODE": "disabled",
    }


def _follow_memory(process: psutil.Process, watch: Watch, over: threading.Event) -> None:
    """The peak is of the process's resident memory, plus the pages that its workers do not share with it."""
    samples = 0
    workers = 0
    while not over.wait(SAMPLE_SECONDS):
        samples += 1
        with suppress(psutil.Error):  # a process may end at any moment
            if samples % WORKERS_EVERY == 0:
                workers = sum(child.memory_full_info().uss for child in process.children(recursive=True))
            watch.peak_gb = max(watch.peak_gb, (process.memory_info().rss + workers) / 1e9)


def end_of_log(folder: Path) -> str:
    return (folder / LOG).read_text(errors="replace")[-3000:]


def run(command: Command, folder: Path) -> Watch:
    """Run a command in a new folder, which also gets what it prints."""
    folder.mkdir(parents=True)
    watch = Watch()
    over = threading.Event()

    def start_and_wait() -> int:
        with (folder / LOG).open("w") as log:
            process = subprocess.Popen(command, cwd=folder, env=_variables(folder), stdout=log, stderr=log)
        threading.Thread(target=_follow_memory, args=(psutil.Process(process.pid), watch, over)).start()
        try:
            return process.wait()
        finally:
            over.set()
            process.kill()  # in case the wait was interrupted

    if watch.time(start_and_wait):
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{end_of_log(folder)}")
    print(f"{folder.name}: {watch.seconds[0]:.1f} s, {watch.peak_gb:.1f} GB", flush=True)
    return watch
