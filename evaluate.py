"""Score a model on a benchmark.

`run` asks every question with greedy decoding, and writes predictions.jsonl as the answers come and results.json at
the end. The same command again resumes. Under torchrun the ranks take whole scenes.

    python evaluate.py run --model out/run --benchmark synspat --data data/synspat --out out/eval
    python evaluate.py run --model HuggingFaceTB/SmolVLM-256M-Instruct --benchmark synspat --data data/small \\
        --out out/eval --limit 10
"""

import argparse
from pathlib import Path

import torch
from tqdm import tqdm

from topofuse import cli, decoding, folders, plots, ranks, synspat
from topofuse.ledger import Ledger
from topofuse.model import Vlm, settle_dtype
from topofuse.samples import about_clip, ask_again
from topofuse.sources import Source, open_source
from topofuse.synspat import Question

# --- Settings ---


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", description=__doc__, help="answer a benchmark's questions and score them")
    cli.add_model_flags(run)
    add = run.add_argument
    add("--benchmark", choices=["synspat"], required=True, help="synspat: the questions of render_scenes.py")
    add("--data", type=Path, required=True, help="the benchmark's folder")
    add("--out", type=Path, required=True, help="folder to write")
    add("--split", choices=["train", "val", "all"], default="val", help="`all` suits a folder from another seed")
    add("--limit", type=cli.number(int, 1), help="keep the first N questions (default: all)")
    add("--max-new-tokens", type=cli.number(int, 1), help="longest reply (default: 16; 512 for the cogmap baseline)")
    add("--seed", type=cli.number(int, 0), default=0, help="recorded only; greedy decoding draws nothing")
    return parser.parse_args(argv)


# --- Answering ---


def answer(
    source: Source, questions: list[Question], ledger: Ledger, args: argparse.Namespace, device: torch.device
) -> None:
    model = Vlm(source, device, args.dtype, args.cache_dir)
    for clip, asked in tqdm(synspat.by_clip(questions).items(), "answering", unit="clip", disable=ranks.RANK > 0):
        seen = about_clip(model.backbone, clip.frames(args.frames), "")
        prompts = [ask_again(model.backbone, seen, question.text) for question in asked]
        for question, reply in zip(asked, decoding.generate_shared(model, prompts, args.max_new_tokens), strict=True):
            ledger.append({"id": question.id, "prediction": reply, "score": synspat.score(question, reply)})


# --- Scoring ---


def accuracy(questions: list[Question], rows: dict[str, folders.Json]) -> folders.Json:
    """A reply that names neither option is wrong, and stays in the denominator."""
    correct = sum(rows[q.id]["score"] for q in questions)
    unparsed = sum(synspat.choice(q, rows[q.id]["prediction"]) is None for q in questions)
    return {
        "score": 100 * correct / len(questions),
        "correct": int(correct),
        "count": len(questions),
        "unparsed": unparsed,
    }


def run(args: argparse.Namespace, device: torch.device) -> None:
    everything = synspat.read(args.data, args.split)
    questions = everything[: args.limit]
    for question in questions:
        synspat.score(question, "")  # a question that cannot be scored is refused before the model loads
    source = open_source(args.model, args.resize, args.clips_as)
    args.max_new_tokens = args.max_new_tokens or synspat.reply_tokens(source.baseline)
    inputs = {"model": source.digest(), "data": synspat.fingerprint(questions)}
    manifest = ranks.claim("eval.json", args, inputs)

    ledger = Ledger(args.out / "predictions.jsonl", [question.id for question in questions])
    scenes = set([*dict.fromkeys(q.clip.scene_id for q in questions)][ranks.RANK :: ranks.WORLD])
    if todo := [q for q in questions if q.clip.scene_id in scenes and q.id not in ledger.done]:
        answer(source, todo, ledger, args, device)
    rows = ledger.collect()
    if ranks.RANK > 0:
        return

    total = accuracy(questions, rows)
    tasks = {
        kind: accuracy([q for q in questions if q.kind == kind], rows) for kind in sorted({q.kind for q in questions})
    }
    results: folders.Json = manifest | {
        "benchmark": args.benchmark, "overall": total["score"], "correct": total["correct"], "count": total["count"],
        "unparsed": total["unparsed"], "chance": 50.0, "partial": len(questions) < len(everything), "tasks": tasks,
        "averaging": "mean over questions", "resize": source.backbone.resize.rule,
    }  # fmt: skip
    folders.write_json(args.out / "results.json", results)
    table = [
        [name, f"{t['score']:.1f}", f"{t['correct']}/{t['count']}", t["unparsed"]]
        for name, t in (tasks | {"overall": total}).items()
    ]
    print(
        plots.text_table(
            [[args.benchmark + " (partial)" * results["partial"], "accuracy", "correct", "unparsed"], *table]
        )
    )


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    with ranks.joined(args.device) as device:
        settle_dtype(args, device)
        run(args, device)


if __name__ == "__main__":
    cli.run(main)
