"""Prints the tables of docs/performance.md from what `run.sh` wrote, and draws its plot with Matplotlib.

python benchmarks/figures.py DIR [PLOT.svg]
"""

import json
import re
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Row = dict[str, Any]
TINY_US, LARGE_US, LARGE_PERMUTE_BYTES = 3, 50, 32e6
LOSS = 0.95  # a ratio under this is listed


@dataclass(frozen=True)
class Group:
    title: str
    file: str
    role: str = "whole"  # or the calls of one peer, or "floor"
    keep: Callable[[Row], bool] = lambda row: True


def named(pattern: str) -> Callable[[Row], bool]:
    return lambda row: bool(re.search(pattern, row["kernel"]))


def large(pattern: str) -> Callable[[Row], bool]:
    return lambda row: row["floor_us"] >= LARGE_US and named(pattern)(row)


GROUPS = (
    Group("oneDNN matmuls | cuBLASLt, same post-ops", "matmul"),
    Group("the same | cuBLASLt, bare product", "matmul", "bare"),
    Group("those with a floor under 3 µs | cuBLASLt", "matmul", keep=lambda row: row["floor_us"] < TINY_US),
    Group("from 3 to 50 µs | cuBLASLt", "matmul", keep=lambda row: TINY_US <= row["floor_us"] < LARGE_US),
    Group("larger, 16-bit | cuBLASLt", "matmul", keep=large("^matmul_b?f16")),
    Group("larger, f32 | cuBLASLt", "matmul", keep=large("^matmul_f32")),
    Group("larger, f32, `math fma`, untuned | cuBLASLt", "fma"),
    Group("oneDNN matmuls, untuned | cuBLASLt", "untuned"),
    Group("`option_set_fwks_key_perf_gpu`, untuned | cuBLASLt", "unseen"),
    Group("`matmul-sweep.kgen`, untuned | cuBLASLt", "sweep"),
    Group("convolutions of real networks | cuDNN", "conv"),
    Group("dense 16-bit, forward | cuDNN", "conv-dense", keep=named("_fwd_b?f16")),
    Group("backward data | cuDNN", "conv-dense", keep=named("_bwd_data_")),
    Group("backward weight | cuDNN", "conv-dense", keep=named("_bwd_weight_")),
    Group("forward with bias and ReLU | cuDNN's fused call", "conv-dense", "cudnn_convolution_relu"),
    *(
        Group(
            f"CK contractions, {dtype} | `torch.einsum`", "contraction", keep=named(rf"^contraction_\w*?[kmn]_{dtype}")
        )
        for dtype in ("f16", "bf16", "f32", "f64")
    ),
    Group("GEMMs with statistics | PyTorch, unfused", "contraction", keep=named("reduce")),
    Group("tt-torch permutes, bf16 | PyTorch", "permute"),
    Group("the same | a copy", "permute", "copy"),
    Group("the largest, 1 byte | a copy", "permute-large", "copy", named("^s8")),
    Group("the largest, 2 bytes | a copy", "permute", "copy", lambda row: row["bytes"] >= LARGE_PERMUTE_BYTES),
    Group("the largest, 4 bytes | a copy", "permute-large", "copy", named("^f32")),
    Group("reductions and softmax | PyTorch", "rowwise"),
    Group("the same | their floor", "rowwise", "floor"),
    Group("fused softmax and norms | `torch.compile`", "fused", "compiled"),
)


def rows_of(folder: Path, name: str) -> list[Row]:
    path = folder / f"{name}.json"
    rows = json.loads(path.read_text())["problems"] if path.is_file() else []
    if missing := [row["name"] for row in rows if row["status"] != "passed" or not row["peer"]]:
        raise SystemExit(f"{path} has no race for {', '.join(missing)}")
    return rows


def peer_us(row: Row, role: str) -> float | None:
    if role == "floor":
        return row["floor_us"]
    times = [peer["time_us"] for peer in row["peers"] if role == peer["role"] or role in peer["calls"]]
    return min(times, default=row["peer_us"] if role == "bare" else None)  # with no post-op, the whole is bare


def table_row(group: Group, rows: list[Row]) -> str | None:
    pairs = [(row, time) for row in rows if group.keep(row) and (time := peer_us(row, group.role))]
    if not (ratios := [time / row["time_us"] for row, time in pairs if not row["same_as"]]):
        return None
    total = sum(time * row["repeat"] for row, time in pairs) / sum(row["time_us"] * row["repeat"] for row, _ in pairs)
    figures = f"**{statistics.geometric_mean(ratios):.2f}** | {statistics.median(ratios):.2f} | {min(ratios):.2f}"
    return f"| {group.title} | {len(ratios)} | {figures} | {total:.2f} |"


def draw(files: dict[str, list[Row]], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "kgen", "font.size": 9}
    panels = {"matmuls, against cuBLASLt": "matmul", "convolutions, against cuDNN": "conv"}
    panels["permutes, against PyTorch"] = "permute"
    figure, axes = plt.subplots(1, 3, figsize=(10, 3.2), sharey=True, layout="constrained")
    for axis, (title, name) in zip(axes, panels.items(), strict=True):
        rows = [row for row in files[name] if not row["same_as"]]
        axis.scatter([x["floor_us"] for x in rows], [x["peer_us"] / x["time_us"] for x in rows], s=9, alpha=0.6)
        axis.axhline(1, color="black", linewidth=0.8)
        axis.set(title=title, xscale="log", yscale="log", xlabel="floor, µs")
    axes[0].set_yticks([0.5, 1, 2, 4, 8, 16], ["0.5", "1", "2", "4", "8", "16"])
    axes[0].set_ylabel("peer's time / kgen's")
    axes[0].minorticks_off()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main(folder: Path, plot: Path | None = None) -> None:
    files = {group.file: rows_of(folder, group.file) for group in GROUPS}
    print("| problems | peer | count | geometric mean | median | worst | total |\n|---|---|--:|--:|--:|--:|--:|")
    print(*filter(None, (table_row(group, files[group.file]) for group in GROUPS)), sep="\n")
    print("\n| race | problem | kgen, µs | peer, µs | ratio |\n|---|---|--:|--:|--:|")
    for name, rows in files.items():
        for row in sorted(rows, key=lambda row: row["peer_us"] / row["time_us"]):
            if (ratio := row["peer_us"] / row["time_us"]) < LOSS and not row["same_as"]:
                print(f"| {name} | `{row['name']}` | {row['time_us']:.1f} | {row['peer_us']:.1f} | {ratio:.2f} |")
    if plot:
        draw(files, plot)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]))
