"""The tables of docs/speed.md, from the results of a CPU and of a GPU."""

from topofuse.common.json_files import Json
from topofuse.reports import tables

ROWS = {  # name: (title, target on two cores, target on an H100)
    "evaluation": ("Evaluation, 18 questions a clip", "10x", "12x"),
    "dirichlet": ("Dirichlet training, warm", "6x", "1.8x"),
    "packed": ("The same, packed five to a clip", "20x", "7x"),
    "fusion": ("Fusion training, warm", "3x", "1.5x"),
    "paper_run": ("A cold, packed run over 2,000 samples", None, "300 s, 40 GB"),
    "vggt": ("VGGT at 32 frames", None, "1.4x, a third of the memory"),
    "window_merge": ("window_merge", None, "85% of a copy, 1x compiled"),
    "masked_scatter_add": ("masked_scatter_add", None, "85% of a copy, 1x compiled"),
    "pooled_dirichlet_ratio": ("pooled_dirichlet_ratio", None, "5x, 1.5x compiled"),
}
SCALING = {"render": "Rendering", "probe": "Probing", "train": "Dirichlet training", "evaluate": "Evaluation"}


def seconds(timed: Json) -> str:
    text = f"{timed['median']:.3g}"
    if timed["runs"] > 1:
        text += f" ({timed['p20']:.3g}-{timed['p80']:.3g})"
    return text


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
    peaks = f"{ours['peak_gb']:.1f} / {baseline['peak_gb']:.1f}"
    return [f"{row['ratio']:.1f}x", seconds(ours), seconds(baseline), peaks, ", ".join(more)]


def speed_table(setting: str, rows: Json) -> list[list[str]]:
    table = [["Work", "Target", "Measured", "Seconds", "Baseline's seconds", "Peak GB, ours / baseline", "Also"]]
    for name, (title, on_cpu, on_gpu) in ROWS.items():
        target = on_cpu if setting == "cpu" else on_gpu
        if target and name in rows:
            table.append([title, target, *cells(rows[name])])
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
    parts = [tables.markdown(table) for table in (speed_table(setting, rows), scaling_table(rows)) if len(table) > 1]
    versions = ", ".join(f"{name} {results['versions'][name]}" for name in ("torch", "transformers", "peft"))
    return "\n".join([*parts, f"{results['hardware']}; {versions}.\n"])
