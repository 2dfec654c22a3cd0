"""Kill the scripts at seeded random moments, run the same command again, and compare with an unbroken run.

`make kills` runs the whole series, on tiny random weights. test_faults.py runs a few.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

import tiny
from helpers import ROOT, arguments, contents, launcher, log, script

MANIFESTS = {"render_scenes": "dataset.json", "probe layers": "probe.json", "evaluate run": "eval.json"}


def send(processes, signal):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal)


@contextmanager
def started(command, flags, ranks=None):
    """The script in a process of its own. Whatever is left of it is ended afterwards."""
    name, words = arguments(command, flags)
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(
            [*launcher(ranks), ROOT / f"{name}.py", *words], stdout=output, stderr=subprocess.STDOUT,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
        )  # fmt: skip
        process.said = lambda: os.pread(output.fileno(), 10**7, 0).decode(errors="replace")
        try:
            yield process
        finally:
            if process.poll() is None:
                send([*process.children(True), process], 9)
                process.wait()


def until(process, happened):
    """Whether it happened before the process ended."""
    while not happened():
        if process.poll() is not None:
            return False
        time.sleep(0.002)
    return True


def result(out):
    """Every file, less what is meant to differ: the pace in the log, and checkpoints, which depend on when it ended."""
    files = {
        str(path): data
        for path, data in contents(out).items()
        if path.parts[0] not in ("checkpoints", "activations", ".lock")
    }
    return files | ({"metrics.jsonl": log(out)} if "metrics.jsonl" in files else {})


def holds_lock(process, out):
    with suppress(psutil.Error):
        return any(file.path == str(out / ".lock") for p in [process, *process.children()] for file in p.open_files())


def unbroken(command, flags, ranks=None):
    """Run to the end. Returns the seconds from taking --out to the last write there."""
    out = flags["out"]
    with started(command, flags, ranks) as process:
        assert process.wait() == 0, process.said()
    return (
        max(path.stat().st_mtime for path in out.rglob("*"))
        - (out / MANIFESTS.get(command, "run.json")).stat().st_mtime
    )


def kill(command, flags, ranks, rng, seconds, in_save):
    """One SIGKILL, to all the job's processes or to the one that writes. Returns where it landed."""
    out = flags["out"]
    with started(command, flags, ranks) as process:
        assert until(process, lambda: holds_lock(process, out)), process.said()
        begun = time.time()
        time.sleep(rng.uniform(0, seconds))
        if in_save:  # the model is written, and the optimiser's state is not
            until(process, lambda: any(t > begun for t in _times(out, "checkpoints/.partial-step-*/topofuse.json")))
        if process.poll() is not None:
            return "too late"
        family = [process, *process.children(True)]
        victims = family if rng.random() < 0.5 else [rng.choice(process.children())] if ranks else [process]
        send(victims, 9)
        code, (_, alive) = process.wait(), psutil.wait_procs(family[1:], 600)
        assert all(p.status() == psutil.STATUS_ZOMBIE for p in alive), "a worker outlived its script"
    return "too late" if code == 0 else "in a save" if any(out.glob("checkpoints/.partial-*")) else "elsewhere"


def _times(folder, pattern):
    with suppress(FileNotFoundError):
        return [path.stat().st_mtime for path in folder.glob(pattern)]
    return []


def series(command, flags, root, kills, ranks=None, runs=1):
    """`runs` runs that are each killed `kills` times and then finished. Returns where the kills landed."""
    whole, landed = root / "whole", Counter()
    seconds = unbroken(command, flags | {"out": whole}, ranks)
    for seed in range(runs):
        rng, broken = random.Random(f"{command} {ranks} {seed}"), flags | {"out": root / f"run-{seed}"}
        for index in range(kills):
            in_save = command.startswith("train") and index % 2 == 0
            landed[kill(command, broken, ranks, rng, seconds / (kills + 1) * (0.7 if in_save else 1.5), in_save)] += 1
        unbroken(command, broken, ranks)
        ours, theirs = result(broken["out"]), result(whole)
        assert not (differing := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]), differing
    return landed


def main(root):
    model, geometry = tiny.save_vlm("smolvlm", root / "model"), tiny.save_dinov2(root / "dinov2")
    scenes = dict(frames=2, size=112, trajectories=1, questions=4)
    data = script("render_scenes", out=root / "data", scenes=40, workers=1, **scenes)
    seen = dict(model=model, data=data)
    probe = script("probe layers", **seen, out=root / "probe", threshold=0.1, basis_rank=4)
    training = seen | dict(steps=48, batch_size=4, lr=1e-3, warmup=3, save_every=4, workers=1)  # into a second epoch
    dirichlet = training | dict(probe=probe, lora_layers="2-5", eval_every=12, eval_scenes=3, cache_dir=root / "cache")
    fusion = training | dict(geometry=geometry, merger_width=16, lora=True)
    for index, (command, flags, ranks, kills) in enumerate(
        [
            ("render_scenes", scenes | dict(scenes=300, workers=2), None, 5),
            ("probe layers", seen | dict(threshold=0.1), None, 4),
            ("evaluate run", seen | dict(benchmark="synspat", split="all", workers=1), None, 4),
            ("train_dirichlet", dirichlet, None, 6),
            ("train_fusion", fusion, None, 6),
            ("train_dirichlet", dirichlet, 2, 5),
            ("train_fusion", fusion | dict(lora=False, dtype="bfloat16"), 2, 5),
        ]
    ):
        if len(sys.argv) == 1 or str(index) in sys.argv:
            landed = series(command, flags, root / str(index), kills, ranks)
            print(
                f"{command}{', ZeRO-2' * bool(ranks)}: equal to the unbroken run; kills {json.dumps(landed)}",
                flush=True,
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder).resolve())
