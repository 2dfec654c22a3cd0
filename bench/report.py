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
    return f"{timed['median']:.3g}" + f" ({timed['p20']:.3g}-{timed['p80']:.3g})" * (timed["runs"] > 1)


def cells(row: Json) -> list[str]:
    ours, baseline = row["ours"], row.get("baseline")
    if not baseline:
        return ["", seconds(ours), "", f"{ours['peak_gb']:.1f}", ""]
    more = []
    if "cold_mean" in row:
        more = [f"cold {baseline['median'] / row['cold_mean']:.1f}x", f"{row['cache_mb_per_clip']:.1f} MB a clip"]
    more += [f"{row['share_of_copy']:.0%} of a copy"] if "share_of_copy" in row else []
    more += [f"{row['ratio_to_compiled']:.2f}x compiled"] if "compiled" in row else []
    peaks = f"{ours['peak_gb']:.1f} / {baseline['peak_gb']:.1f}"
    return [f"{row['ratio']:.1f}x", seconds(ours), seconds(baseline), peaks, ", ".join(more)]


def markdown(setting: str, results: Json) -> str:
    rows = results.get("rows", {})
    table = [["Work", "Target", "Measured", "Seconds", "Baseline's seconds", "Peak GB, ours / baseline", "Also"]]
    for name, (title, on_cpu, on_gpu) in ROWS.items():
        if target := on_cpu if setting == "cpu" else on_gpu:
            table.append([title, target, *(cells(rows[name]) if name in rows else ["not measured", *[""] * 4])])
    text = tables.markdown(table if rows else [line[:3] for line in table])
    scaling = [["Script", "Scenes", "Seconds", "Growth", "Peak GB"]]
    for name, title in SCALING.items():
        if sizes := list(rows.get(f"scaling_{name}", {}).values()):
            small, large = sizes
            scaling.append([
                title, f"{small['scenes']}, {large['scenes']}", f"{seconds(small)}, {seconds(large)}",
                f"{large['median'] / small['median']:.1f}x", f"{small['peak_gb']:.2f}, {large['peak_gb']:.2f}",
            ])  # fmt: skip
    if scaling[1:]:
        text += f"\n{tables.markdown(scaling)}"
    if rows:
        versions = ", ".join(f"{name} {results['versions'][name]}" for name in ("torch", "transformers", "peft"))
        text += f"\n{results['hardware']}; {versions}.\n"
    return text
