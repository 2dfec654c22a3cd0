"""Every stage of the papers' recipes on tiny models and miniature data, offline after `download`."""

import hashlib
import http.server
import io
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
import threading
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

import test_released
from helpers import ROOT, contents, conversation, rows, write_video
from test_benchmarks import hub_files, png  # noqa: F401 (a fixture)
from test_handing_on import Hub
from topofuse.benchmarks import BENCHMARKS

pytestmark = pytest.mark.slow
DOWNLOADED = ("vsibench", "cvbench", "blink", "sparbench", "mindcube")
ENCODER = "tiny/vggt"  # the sizes of facebook/VGGT-1B are known by its id
SHORT = "--max-new-tokens 2 --workers 0"


class Repositories(Hub):
    """Serves `server.repositories`: the files of each hub id."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        name, action, revision, file = re.fullmatch(
            r"(?:/api)?(?:/models|/datasets)?/([^/]+(?:/[^/]+)?)/?([^/]*)/?([^/]*)/?(.*)", path
        ).groups()
        if name not in self.server.repositories:
            return self.send_error(404)
        files = self.server.repositories[name]
        commit = revision if len(revision) == 40 else self.COMMIT
        oids = {each: hashlib.sha1(data).hexdigest() for each, data in files.items()}
        if action == "resolve":
            return self.send(files[file], **{"ETag": f'"{oids[file]}"', "X-Repo-Commit": commit})
        if action == "tree":
            return self.send([dict(type="file", path=each, size=len(files[each]), oid=oids[each]) for each in files])
        self.send({"id": name, "sha": commit, "siblings": [{"rfilename": each} for each in files]})

    do_HEAD = do_GET


def archive(names):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as tar:
        for seed, name in enumerate(names):
            picture = png(seed, (96, 32))["bytes"]
            entry = tarfile.TarInfo(name)
            entry.size = len(picture)
            tar.addfile(entry, io.BytesIO(picture))
    return buffer.getvalue()


def training_data(folder):
    """The mix's four repositories in their published layouts. Half of SPAR's rows show a room of VSI-Bench."""
    photos = [f"spar/scannet/images/{room}/image_color/0.jpg" for room in ("scene0900_00", "scene0025_00")]
    spar = archive(photos)
    write_video(folder / "room.mp4", 4)
    media = {
        "spar_234k": [dict(images=[photo]) for photo in photos] * 5,
        "llava_hound_64k": [dict(video="llava_hound/frames/4410021")] * 2,
        "merged_qa_scannet_train": [dict(video="scannet/videos/scene0900_00.mp4")] * 2,
        "vsi_appearance_order_vsibench_scannet": [dict(video="scannet/scene0900_00.mp4")] * 2,
    }
    annotations = {}
    for name, shown in media.items():
        records = [conversation(f"<image>\nHow many of {i}?", "3", **keys) for i, keys in enumerate(shown)]
        annotations[f"{name}.json"] = json.dumps(records).encode()
    hound = archive(f"4410021/c01_000{number}.jpeg" for number in range(2))
    return {
        "Journey9ni/SpatialStackData": annotations,
        "jasonzhango/SPAR-7M": {"spar-00.tar.gz": spar[:100], "spar-01.tar.gz": spar[100:]},
        "ShareGPTVideo/train_video_and_instruction": {"train_300k/chunk_0.tar.gz": hound},
        "Journey9ni/aweb": {"ScanNet/videos/train/scene0900_00.mp4": (folder / "room.mp4").read_bytes()},
    }


@pytest.fixture(scope="module")
def hub(models, vggt, hub_files, tmp_path_factory):  # noqa: F811
    scratch = tmp_path_factory.mktemp("hub")
    vsibench = shutil.copytree(hub_files["vsibench"], scratch / "vsibench")
    shutil.make_archive(vsibench / "arkitscenes", "zip", vsibench, "arkitscenes")  # the hub has only zips
    folders = {BENCHMARKS[name].hub_id: hub_files[name] for name in DOWNLOADED} | {
        "nyu-visionx/VSI-Bench": vsibench,
        "Qwen/Qwen3.5-4B": models["qwen35"],
        "Qwen/Qwen2.5-VL-7B-Instruct": models["qwen25"],
        ENCODER: vggt,
        "Journey9ni/SpatialStack-Qwen3.5-4B": test_released.write(scratch / "released", models["qwen35"], vggt)[0],
    }
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Repositories) as server:
        server.repositories = training_data(scratch)
        for name, folder in folders.items():
            server.repositories[name] = {path.as_posix(): data for path, data in contents(folder).items()}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def shell(hub, tmp_path_factory):
    """Runs a line of bash in a folder that has recipes/. All but `download` run offline. Returns what it printed."""
    folder = tmp_path_factory.mktemp("recipes")
    (folder / "recipes").symlink_to(ROOT / "recipes")
    (folder / "bin").mkdir()
    variables = {
        "PATH": os.pathsep.join([str(folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "HOME": str(folder),
        "GEOMETRY": ENCODER,
        "HF_ENDPOINT": hub,
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_UPDATE_CHECK": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
        "OMP_NUM_THREADS": "1",
    }

    def run(line, status=0):
        offline = {} if " download" in line else {"HF_HUB_OFFLINE": "1"}
        streams = dict(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        done = subprocess.run(["bash", "-c", line], cwd=folder, env=variables | offline, timeout=600, **streams)
        assert done.returncode == status, done.stdout
        return done.stdout

    run.folder = folder
    forks = ROOT / "tests/fork_server.py"
    with tempfile.TemporaryDirectory() as short:  # a socket's path may have only about 100 characters
        programs = {
            "python": f'exec "{sys.executable}" -S "{forks}" "{short}/socket" "$@"',
            "torchrun": 'shift 3; exec python "$@"',  # one rank
            "scontrol": "echo 127.0.0.1; echo second-node",
            "srun": 'shift 2; export SLURM_NTASKS=2; SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &\n'
            'SLURM_PROCID=0 SLURM_LOCALID=0 "$@" && wait $!',
        }
        for name, text in programs.items():
            (folder / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
            (folder / "bin" / name).chmod(0o755)
        command = [sys.executable, forks, "serve", f"{short}/socket"]
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, start_new_session=True) as server:
            try:
                assert b"ready\n" in server.stdout
                yield run
            finally:
                os.killpg(server.pid, signal.SIGKILL)


def stored(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def spatialstack(shell):
    """The start of a command, once `download` has run."""
    recipe = "bash recipes/spatialstack.sh"
    assert "650 GB" in shell(f"{recipe} download")
    shutil.rmtree(shell.folder / "data/archives")  # as it says that one may
    return recipe


def test_spatialstack(shell, spatialstack):
    out = shell.folder / "out/spatialstack"
    flags = "--lora --merger-width 8 --steps 1 --batch-size 8 --frames 2 --min-frames 1 --workers 0"
    checked = shell(f"{spatialstack} check {flags}")
    assert re.search(r"rows show a room of VSI-Bench.*; [1-5] are left out", checked)
    assert stored(out / "fused/dry-run/report.json")["problems"] == []
    assert ("flash-linear-attention is missing" in checked) != bool(find_spec("fla"))

    first = shell(f"{spatialstack} released {SHORT}")
    assert re.search(r"fused +not run +67.5\nthe authors' checkpoint +\d+\.\d +67.5", first)
    assert "warning: the authors' checkpoint scores" in first

    assert "rows show a room that VSI-Bench asks about" in shell(f"{spatialstack} train {flags}")
    for arm, geometry in (("none", "none"), ("fused", ENCODER)):
        trained = stored(out / arm / "run.json")["flags"]
        assert (trained["geometry"], trained["lora"], trained["resize"]) == (geometry, True, "crop:518")

    shell(f"{spatialstack} score {SHORT}")
    scores = [stored(path) for path in out.glob("*/*/results.json")]
    assert len(scores) == 13 and not any(each["partial"] for each in scores)
    assert {each["protocol"]["resize"] for each in scores} == {"area:200704-1605632"}

    table = shell(f"{spatialstack} table")
    assert table.count("fused: difference") == 4 and "secondary sources" in table
    assert table.startswith("vsibench: 6 items")  # with no remark on different views
    for arm, title, theirs in (("base", "untuned", 53.6), ("none", "without geometry", 64.8), ("fused", "fused", 67.5)):
        ours = stored(out / "vsibench" / arm / "results.json")["overall"]
        assert re.search(rf"\n{title} +{ours:.1f} +{theirs}\n", table)


@pytest.mark.long
def test_the_slurm_job_on_two_ranks(shell, spatialstack):
    """SLURM is a stand-in too, so this shows nothing of its signals."""
    for job in range(10000):  # the job's id gives its port
        with socket.socket() as trial, suppress(OSError):
            trial.bind(("127.0.0.1", 20000 + job))
            break
    slurm = f"SLURM_JOB_ID={job} SLURM_JOB_NODELIST=nodes SLURM_CPUS_PER_TASK=1 SLURM_TMPDIR=$PWD GLOO_SOCKET_IFNAME=lo"
    flags = "--merger-width 8 --steps 1 --batch-size 2 --frames 1 --min-frames 1 --workers 0"
    said = shell(f"{slurm} OUT=job ARMS=fused BENCHMARKS=blink bash recipes/spatialstack.slurm {flags}")
    assert "ZeRO-2 on 2 ranks" in said and "base: difference" in said
    assert list(shell.folder.glob(f"triton-*-{job}"))


def test_topology(shell):
    out = shell.folder / "topology"
    recipe = "OUT=topology SEEDS=0 LAMBDAS=3 LAMBDA=3 bash recipes/topology.sh"
    flags = "--lora-layers 1-3 --steps 1 --batch-size 2 --eval-every 0 --workers 0"
    shell(f"{recipe} download")
    shell(f"{recipe} render --scenes 10 --counterfactuals 1 --frames 2 --size 224 --trajectories 1 --workers 1")
    shell(f"{recipe} probe --rank-sweep")
    assert "lambda-3: difference" in shell(f"{recipe} sweep {flags}")
    shell(f"{recipe} train {flags}")
    runs = {path.parts[-4]: stored(path)["flags"] for path in out.glob("*/0/run/run.json")}
    assert len(runs) == 7
    for arm, trained in runs.items():
        expected = ("mask", None, None) if arm.startswith("mask-") else ("names", 1, 2)
        assert (trained["pool"], trained["frames"], trained["tau"]) == expected
        assert rows(out / arm / "0/run/metrics.jsonl")[0]["scenes_counted"]

    # Every arm is scored by the same commands, so two stand for all.
    shell(f"ARMS='plain mask-lambda-3' {recipe} score {SHORT}")
    table = shell(f"ARMS='plain mask-lambda-3' {recipe} table")
    assert table.count("mask-lambda-3: difference") >= 2 and "differs from the first probe" not in table
    assert stored(out / "mindcube/results.json")["split"] == "full"
    assert stored(out / "plain/0/vsibench/results.json")["protocol"]["frames"] == 32


def test_after_sigterm_a_recipe_waits_for_its_ranks_and_begins_nothing_more(shell):
    (shell.folder / "ranks.sh").write_text("kill -TERM $PPID; sleep 0.2; echo saved\n")
    assert shell("LAUNCH='sh ranks.sh' bash recipes/spatialstack.sh train", status=143).count("saved") == 1


@pytest.mark.parametrize(
    "line, message",
    [
        ("spatialstack.sh table --lora", "takes no flags"),
        ("spatialstack.sh score --lora", "unrecognized arguments: --lora"),
        ("spatialstack.sh train --geometry=none", "set OUT, MODEL or GEOMETRY"),
        ("topology.sh", "usage:"),
    ],
)
def test_no_flag_is_dropped_in_silence(shell, line, message):
    assert message in shell(f"bash recipes/{line}", status=2)
