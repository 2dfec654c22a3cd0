"""Run the tests on CUDA and then the benchmark, in parts of at most eight minutes, the most valuable first.

It downloads nothing. The same command again goes on with the parts that have not passed. Results go to bench/results/
and into the docs, and each part's output to out/gpu-check/.

    make gpu-check
    make gpu-check FLAGS="--most 1"
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from bench.run import ROOT, hardware
from topofuse import cli
from topofuse.common import files, json_files
from topofuse.common.devices import pick_device
from topofuse.common.json_files import Json
from topofuse.reports import tables

SECONDS = 8 * 60
RESULTS = ROOT / "bench/results/gpu-check.json"
ENVIRONMENT = {"TOPOFUSE_TEST_DEVICE": "cuda", "HF_HUB_OFFLINE": "1"}
PYTEST = ["-m", "pytest", "-q"]
ONE_PROCESS = ["-m", "", "-k", "not (zero2 or rank or new_process or that_comparison)"]
BENCH = ["-m", "bench.run", "--parts"]
PARTS = {
    "devices": [*PYTEST, "tests/test_devices.py", "-m", "not pretrained"],
    "kernel-tests": [*PYTEST, "tests/test_kernels.py", "-k", "not compiles", "-m", ""],
    "trainers": [
        *PYTEST,
        "tests/test_training.py",
        "tests/test_dirichlet.py",
        "tests/test_true_depth.py",
        *ONE_PROCESS,
    ],
    "other-scripts": [*PYTEST, "tests/test_evaluate.py", "tests/test_rooms.py", "tests/test_released.py", *ONE_PROCESS],
    "mix": [*BENCH, "mix"],
    "evaluation": [*BENCH, "evaluation"],
    "dirichlet": [*BENCH, "dirichlet"],
    "fusion": [*BENCH, "fusion"],
    "ten-questions": [*BENCH, "ten_questions"],
    "long-sample": [*BENCH, "long_sample"],
    "qwen-layers": [*BENCH, "linear_attention", "lengths", "packed_qwen35"],
    "kernels": [*BENCH, "kernels"],
    "vggt": [*BENCH, "vggt"],
    "paper-run": [*BENCH, "paper_run"],
}


def run_part(words: list[str], log: Path) -> Json:
    start = time.monotonic()
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, *words],
            cwd=ROOT,
            env=os.environ | ENVIRONMENT,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            outcome = "failed" if process.wait(SECONDS) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "timed out"
        finally:
            if process.poll() is None:  # with its workers, which would keep the GPU's memory
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    return {"outcome": outcome, "seconds": round(time.monotonic() - start)}


def check(parts: dict[str, list[str]], machine: Json, path: Path, logs: Path, most: int | None = None) -> Json:
    """Parts that have not been tried come before those that have failed. Another machine starts afresh."""
    older = json_files.read_json(path) if path.exists() else {}
    done = older["parts"] if machine.items() <= older.items() else {}
    untried = [name for name in parts if name not in done]
    failed = [name for name in parts if name in done and done[name]["outcome"] != "passed"]

    results = machine | {"parts": done}
    logs.mkdir(parents=True, exist_ok=True)
    for name in (untried + failed)[:most]:
        print(f"{name}: running; its output is in {logs / name}.log", flush=True)
        done[name] = run_part(parts[name], logs / f"{name}.log")
        print(f"{name}: {done[name]['outcome']} after {done[name]['seconds']} s", flush=True)
        files.write_json(path, results)
    return results


def markdown(results: Json) -> str:
    table: list[list[object]] = [["Part", "Outcome", "Seconds"]]
    for name, part in results["parts"].items():
        table.append([name, part["outcome"], part["seconds"]])
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    return f"{tables.markdown(table)}\n{results['hardware']}; {versions}.\n"


def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("--most", type=cli.POSITIVE, help="parts to run now (default: all that are left)")
    args = parser.parse_args(argv)
    machine = {"format": files.FORMAT, "hardware": hardware(pick_device("cuda")), "versions": files.versions()}
    results = check(PARTS, machine, RESULTS, ROOT / "out/gpu-check", args.most)

    tables.fill_block(ROOT / "docs/gpu.md", "gpu-check", markdown(results))
    print(f"\n{markdown(results)}\n{len(PARTS) - len(results['parts'])} parts have not been tried.")
    if any(part["outcome"] != "passed" for part in results["parts"].values()):
        sys.exit("error: some parts did not pass; the same command tries them again")


if __name__ == "__main__":
    cli.run(main)
