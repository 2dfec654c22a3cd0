"""The tables of docs/speed.md, from the results of a CPU and of a GPU."""

from topofuse.common.json_files import Json
from topofuse.reports import tables

ROWS = {
    "mix": "Fusion on Qwen3.5, a cold epoch of the real mix in miniature",
    "mix_packed": "The same, packed",
    "packed_qwen35": "Qwen3.5, eight questions a clip, packed, beside unpacked",
    "evaluation": "Evaluation, 18 questions a clip",
    "dirichlet": "Dirichlet training, warm",
    "packed": "The same, packed five to a clip",
    "fusion": "Fusion training, warm",
    "first_epoch": "Fusion, first epoch, one question a clip",
    "ten_questions": "The same, ten questions a clip, shuffled",
    "long_sample": "LoRA on Qwen3.5, 32 frames",
    "linear_attention": "A linear-attention layer, 6,400 tokens, both passes",
    "pixels": "Pixel work in the process that feeds the GPU",
    "lmms_eval": "The evaluation command, beside lmms-eval",
    "trl": "The command for two epochs of LoRA, beside TRL",
    "paper_run": "A cold, packed run over 2,000 samples",
    "vggt": "VGGT at 32 frames",
    "window_merge": "window_merge",
    "masked_scatter_add": "masked_scatter_add",
    "pooled_dirichlet_ratio": "pooled_dirichlet_ratio",
}
GROWTH = {  # name: (title, beside)
    "linear_attention_growth": ("That linear-attention layer at 6,400 tokens", "1,600 tokens"),
    "lengths": ("Qwen3.5, 18 questions of 28 to 62 tokens", "18 of 45 tokens"),
    "prefix_memory_qwen35": ("Memory that 18 questions add, Qwen3.5-4B", "32 frames' keys and values"),
    "prefix_memory_qwen25-7B": ("The same, Qwen2.5-VL-7B", "the same"),
    "long_video": ("Eight frames of a 20-minute video", "of a 2-minute one"),
    "large_folder": ("50 questions about a folder of 5,000 frames", "of 4 frames"),
    "large_file": ("A file of 590,000 rows, through the first step", "json.load"),
}
SCALING = {"render": "Rendering", "probe": "Probing", "train": "Dirichlet training", "evaluate": "Evaluation"}


def seconds(timed: Json) -> str:
    return f"{timed['median']:.3g}"


def cells(row: Json) -> list[str]:
    ours = row["ours"]
    baseline = row.get("baseline")
    if not baseline:
        return ["", seconds(ours), "", f"{ours['peak_gb']:.1f}", ""]

    more = []
    if "cold_mean" in row:
        more.append(f"cold {baseline['median'] / row['cold_mean']:.1f}x")
        more.append(f"{row['cache_mb_per_clip']:.1f} MB a clip")
    if "share_of_copy" in row:
        more.append(f"{row['share_of_copy']:.0%} of a copy")
    if "compiled" in row:
        more.append(f"{row['ratio_to_compiled']:.2f}x compiled")
    peaks = f"{ours['peak_gb']:.1f}/{baseline['peak_gb']:.1f}"
    return [
        f"{row['ratio']:.{2 if row['ratio'] < 2 else 1}f}x",
        seconds(ours),
        seconds(baseline),
        peaks,
        ", ".join(more),
    ]


def speed_table(rows: Json) -> list[list[str]]:
    table = [["Work", "Speed-up", "Seconds", "Baseline's", "Peak GB, ours/baseline's", "Also"]]
    for name, title in ROWS.items():
        if name in rows:
            table.append([title, *cells(rows[name])])
    return table


def growth_table(rows: Json) -> list[list[str]]:
    table = [["Work", "Beside", "Ratio", "Each"]]
    for name, (title, beside) in GROWTH.items():
        if name not in rows:
            continue
        row = rows[name]
        if "added_mb" in row:
            growth = row["added_mb"] / row["prefix_mb"]
            each = f"{row['added_mb']:.0f} MB, {row['prefix_mb']:.0f} MB"
        else:
            growth = 1 / row["ratio"]
            each = f"{row['ours']['median']:.3g} s, {row['baseline']['median']:.3g} s"
        table.append([title, beside, f"{growth:.2f}x", each])
    return table


def scaling_table(rows: Json) -> list[list[str]]:
    table = [["Script", "Scenes", "Seconds", "Growth", "Peak GB"]]
    for name, title in SCALING.items():
        if f"scaling_{name}" not in rows:
            continue
        small, large = rows[f"scaling_{name}"].values()
        scenes = f"{small['scenes']}, {large['scenes']}"
        growth = f"{large['median'] / small['median']:.1f}x"
        peaks = f"{small['peak_gb']:.2f}, {large['peak_gb']:.2f}"
        table.append([title, scenes, f"{seconds(small)}, {seconds(large)}", growth, peaks])
    return table


def markdown(setting: str, results: Json) -> str:
    """The rows that were measured, and on what."""
    rows = results.get("rows")
    if not rows:
        return ""
    all_three = (speed_table(rows), growth_table(rows), scaling_table(rows))
    parts = [tables.markdown(table) for table in all_three if len(table) > 1]
    libraries = ("topofuse", "torch", "transformers", "peft")
    versions = ", ".join(f"{name} {results['versions'][name]}" for name in libraries)
    source = f"`bench/results/{setting}.json` has each timing's spread."
    return "\n".join([*parts, f"{results['hardware']}; {versions}. {source}\n"])
