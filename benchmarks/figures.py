"""Prints the figures of docs/performance.md, and more, from what `run.sh` and `models.sh` wrote, and draws a plot.

python benchmarks/figures.py DIR [PLOT.svg]    (the plot needs Matplotlib)
"""

import json
import math
import re
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Row = dict[str, Any]
LOSS = 0.95  # a ratio under this is listed


@dataclass(frozen=True)
class Group:
    title: str
    file: str
    kernels: str  # a regular expression for the start of their names
    role: str = "whole"  # or the calls of one peer, "floor", or "best" for the faster of eager and compiled
    floors_us: tuple[float, float] = (0, math.inf)
    m: tuple[int, ...] = ()  # any, if empty

    def pick(self, files: dict[str, list[Row]]) -> list[Row]:
        least, most = self.floors_us
        rows = [x for x in files[self.file] if re.match(self.kernels, x["kernel"]) and least <= x["floor_us"] < most]
        return [x for x in rows if not self.m or any(f"[m={m}," in x["name"] for m in self.m)]


LARGE = (50, math.inf)
COMPILED = "`torch.compile`, the better of its default and `max-autotune`"
ROWWISE = "(sum|amax|norm2|softmax)_"
MATMULS = Group("oneDNN matmuls | cuBLASLt, same post-ops", "matmuls", "matmul_")
CONVOLUTIONS = Group("convolutions of real networks | cuDNN", "convolutions", "(?!dense)")
PERMUTES = Group("tt-torch permutes, bf16 | PyTorch", "rows", "permute_")
GROUPS = (
    MATMULS,
    Group("the same | cuBLASLt, bare product", "matmuls", "matmul_", "bare"),
    Group("those with a floor under 3 µs | cuBLASLt", "matmuls", "matmul_", floors_us=(0, 3)),
    Group("from 3 to 50 µs | cuBLASLt", "matmuls", "matmul_", floors_us=(3, 50)),
    Group("oneDNN's larger matmuls, 16-bit | cuBLASLt", "matmuls", "matmul_b?f16", floors_us=LARGE),
    Group("larger, f32 | cuBLASLt", "matmuls", "matmul_f32", floors_us=LARGE),
    Group("larger, f32, `math fma`, untuned | cuBLASLt", "untuned", "fma_"),
    Group("oneDNN matmuls, untuned | cuBLASLt", "untuned", "untuned_"),
    Group("oneDNN's `option_set_fwks_key_perf_gpu`, untuned | cuBLASLt", "untuned", "unseen_"),
    Group("16-bit decoding, untuned | cuBLASLt", "untuned", "decode"),
    Group("16-bit middling sizes, untuned | cuBLASLt", "untuned", "middling|heads"),
    Group("fresh matmuls, untuned | cuBLASLt", "fresh", "fresh_"),
    Group("those in 16 bits | the same", "fresh", "fresh_(batched_)?b?f16"),
    CONVOLUTIONS,
    Group("dense 16-bit, forward | cuDNN", "convolutions", "dense.d_fwd_b?f16"),
    Group("backward data | cuDNN", "convolutions", "dense.d_bwd_data"),
    Group("backward weight | cuDNN", "convolutions", "dense.d_bwd_weight"),
    Group("forward with bias and ReLU | cuDNN's fused call", "convolutions", "dense", "cudnn_convolution_relu"),
    Group("fresh convolutions, untuned | cuDNN", "fresh", "convolutions_"),
    Group("contractions, 16-bit | `torch.einsum` or one GEMM", "matmuls", "(two|six)_axes_b?f16"),
    Group("f32 | the same", "matmuls", "(two|six)_axes_f32"),
    Group("f64 computed in f32 | the same", "matmuls", "two_axes_f64_f32"),
    Group("f64 matmuls and contractions | cuBLASLt", "matmuls", "doubles_|(two|six)_axes_f64(_f64)?$"),
    Group("GEMMs with row statistics | PyTorch, unfused", "matmuls", "statistics"),
    PERMUTES,
    Group("the same | a copy", "rows", "permute_", "copy"),
    Group("the largest, in 1 byte | a copy", "rows", "large_transpose_u8", "copy"),
    Group("in 2 bytes | a copy", "rows", "large_transpose_bf16", "copy"),
    Group("in 4 bytes | a copy", "rows", "large_transpose_f32", "copy"),
    Group("reductions and softmax | PyTorch", "rows", ROWWISE),
    Group("the same | their floor", "rows", ROWWISE, "floor"),
    Group("fused softmax and norms | PyTorch", "rows", "fused_"),
    Group(f"fused softmax and norms | {COMPILED}", "compiled", "fused_", "compiled"),
)
BEST = "PyTorch, eager or compiled"
SDPA = "the faster of cuDNN and Flash"
MODEL_GROUPS = (
    Group("gated projections | `torch.compile`", "models*", "swiglu", "compiled"),
    Group(f"a gated MLP | {BEST}", "models*", "mlp", "best"),
    Group(f"a BERT-large layer, as one kernel | {BEST}", "models*", "whole_bert", "best"),
    Group(f"a ResNet bottleneck, as one kernel | {BEST}", "models*", "whole_bottleneck", "best"),
    Group("a softmax of a product | cuBLASLt, then PyTorch", "models*", "product_softmax"),
    Group(f"operators with indices | {BEST}", "models*", "embed|append|concat|rotate|pool|top|running", "best"),
    Group("the large gathers, scatters and concats | a copy", "models*", "embed|append|concat", "copy", (10, math.inf)),
    Group(f"a projection with cross-entropy, 128,256 words | {BEST}", "models*", "loss", "best", (3000, math.inf)),
    Group("50,304 words | the same", "models*", "loss", "best", (0, 3000)),
    Group(f"attention | {SDPA}", "models*", "(sweep|model)_[a-z]+$"),
    Group("those of real models | the same", "models*", "model_[a-z]+$"),
    Group("masks and score functions | FlexAttention", "models*", "variant_[a-z]+$", "flex_attention"),
    Group(f"decoding | {SDPA}", "models*", "contiguous$"),
    Group("latent decoding | a copy", "models*", "latent$", "copy"),
    Group(f"attention, forward and backward | {SDPA}", "models*", "(sweep|model)_.*_grad"),
    Group("its variants | FlexAttention", "models*", "variant_.*_grad", "flex_attention"),
    *(
        Group(f"4-bit weights, m in {m} | dense 16-bit cuBLASLt", "models*", "int4", "dense weights", m=m)
        for m in ((1, 16), (64,), (256,), (4096,))
    ),
    Group("the same, m = 1 | `_weight_int4pack_mm`", "models*", "int4", "_weight_int4pack_mm", m=(1,)),
    Group("8-bit weights | dense 16-bit cuBLASLt", "models*", "int8_weights", "bare"),
    Group("fp8 in blocks | `_scaled_mm`", "models*", "deepseek_fp8", "_scaled_mm"),
    Group("fp8 with row scales | the same", "models*", "fp8_rows", "_scaled_mm"),
    Group("int8 by int8 | `_int_mm`", "models*", "int8$", "_int_mm"),
    Group("grouped matmuls | `_grouped_mm`", "models*", "grouped$", "_grouped_mm"),
    Group("half of the rows in one group | the same", "models*", "skewed$", "_grouped_mm"),
    Group(f"a layer of experts | {BEST}", "models*", "experts$", "best"),
)


def rows_of(folder: Path, name: str) -> list[Row]:
    """Of the files that match. Where several have one problem, the newest counts."""
    paths = sorted(folder.glob(f"{name}.json"), key=lambda path: path.stat().st_mtime)
    return list({row["name"]: row for path in paths for row in json.loads(path.read_text())["problems"]}.values())


def was_raced(row: Row) -> bool:
    return row["status"] == "passed" and bool(row["peer"])


def peer_us(row: Row, role: str) -> float | None:
    if role == "floor":
        return row["floor_us"]
    roles = ("whole", "compiled") if role == "best" else (role,)
    times = [peer["time_us"] for peer in row["peers"] if peer["role"] in roles or role in peer["calls"].split(", ")]
    return min(times, default=row["peer_us"] if role == "bare" else None)  # with no post-op, the whole is bare


def table_row(group: Group, rows: list[Row]) -> str | None:
    pairs = [(row, time) for row in rows if (time := peer_us(row, group.role))]
    if not (ratios := [time / row["time_us"] for row, time in pairs if not row["same_as"]]):
        return None
    total = sum(time * row["repeat"] for row, time in pairs) / sum(row["time_us"] * row["repeat"] for row, _ in pairs)
    figures = f"**{statistics.geometric_mean(ratios):.2f}** | {statistics.median(ratios):.2f} | {min(ratios):.2f}"
    return f"| {group.title} | {len(ratios)} | {figures} | {total:.2f} |"


def own_comparisons(rows: list[Row], parts: list[Row]) -> Iterator[str]:
    """kgen against itself: a layer and its parts, and a cache in pages and in one piece."""
    rows, parts = ([row for row in some if row["time_us"]] for some in (rows, parts))
    for whole in (row for row in rows if row["kernel"].startswith("whole_")):
        own = [row for row in parts if row["kernel"].startswith(whole["kernel"].removeprefix("whole_"))]
        if apart := sum(row["time_us"] * row["repeat"] for row in own):
            yield _compared(whole, "as separate kernels", apart)
    contiguous, paged = ([row for row in rows if row["kernel"] == kernel] for kernel in ("contiguous", "paged"))
    if [row["flops"] for row in contiguous] == [row["flops"] for row in paged]:
        yield from (_compared(x, "contiguous", other["time_us"]) for x, other in zip(paged, contiguous, strict=True))


def _compared(row: Row, other: str, other_us: float) -> str:
    return f"| `{row['name']}` | {other} | {row['time_us']:.1f} | {other_us:.1f} | {other_us / row['time_us']:.2f} |"


def draw(files: dict[str, list[Row]], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "kgen", "font.size": 9}
    panels = {"matmuls: cuBLASLt": MATMULS, "convolutions: cuDNN": CONVOLUTIONS, "permutes: PyTorch": PERMUTES}
    figure, axes = plt.subplots(1, 3, figsize=(10, 3.2), sharey=True, layout="constrained")
    for axis, (title, group) in zip(axes, panels.items(), strict=True):
        rows = [row for row in group.pick(files) if not row["same_as"]]
        axis.scatter([x["floor_us"] for x in rows], [x["peer_us"] / x["time_us"] for x in rows], s=9, alpha=0.6)
        axis.axhline(1, color="black", linewidth=0.8)
        axis.set(title=title, xscale="log", yscale="log", xlabel="floor, µs")
    axes[0].set_yticks([0.5, 1, 2, 4, 8, 16], ["0.5", "1", "2", "4", "8", "16"])
    axes[0].set_ylabel("peer's time / kgen's")
    axes[0].minorticks_off()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main(folder: Path, plot: Path | None = None) -> None:
    everything = {group.file: rows_of(folder, group.file) for group in GROUPS + MODEL_GROUPS}
    files = {name: list(filter(was_raced, rows)) for name, rows in everything.items()}
    print("| problems | peer | count | geometric mean | median | worst | total |\n|---|---|--:|--:|--:|--:|--:|")
    print(*filter(None, (table_row(group, group.pick(files)) for group in GROUPS + MODEL_GROUPS)), sep="\n")
    if lines := list(own_comparisons(everything["models*"], rows_of(folder, "parts"))):
        print("\n| problem | against kgen | µs | the other, µs | ratio |\n|---|---|--:|--:|--:|", *lines, sep="\n")
    print("\n| race | problem | kgen, µs | peer, µs | ratio |\n|---|---|--:|--:|--:|")
    for name, rows in files.items():
        pairs = [(peer_us(row, "best") or row["peer_us"], row) for row in rows if not row["same_as"]]
        for time, row in sorted(pairs, key=lambda pair: pair[0] / pair[1]["time_us"]):
            if (ratio := time / row["time_us"]) < LOSS:
                print(f"| {name.strip('*')} | `{row['name']}` | {row['time_us']:.1f} | {time:.1f} | {ratio:.2f} |")
    if plot:
        draw(files, plot)
    if missing := [
        f"{row['name']}: {row['reason']}" for rows in everything.values() for row in rows if not was_raced(row)
    ]:
        raise SystemExit("\n".join(["These figures are incomplete. There is no race for:", *missing]))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]))
