#!/usr/bin/env bash
# Makes the races of docs/performance.md, on a GPU: benchmarks/run.sh DIR [BENCHDNN_FILE CONV_COMMANDS]
# The two files are other projects' lists of problems; without them, their rows are left out.
set -uo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
out=$1
python "$root/benchmarks/derive.py" "$out/specs"

race() {
  echo "== [${SECONDS}s] $1"
  kgen bench "${@:2}" --no-edges --out "$out/generated/$1" --json "$out/$1.json" | tail -n 24
}

race matmul "$root/specs/onednn"
[ $# -lt 3 ] || race conv "$3"
race conv-dense "$root/benchmarks/conv-dense.kgen"
race permute "$root/specs/tt-torch"
race permute-large "$out"/specs/permute-*.kgen
race rowwise "$root/benchmarks/rowwise.kgen" --only 'sum_*' --only 'amax_*' --only 'norm2_*' --only 'softmax_*'
race fused "$root/benchmarks/rowwise.kgen" --only 'fused_*' --compile
race contraction "$root/specs/ck" --only 'contraction_*' --only '*gemm_reduce*' --only 'gemm_bias_add_reduce*'
[ $# -lt 2 ] || race unseen "$2" --no-tuning
race fma "$out/specs/fma.kgen"
race untuned "$root/specs/onednn" --no-tuning
race sweep "$root/benchmarks/matmul-sweep.kgen" --no-tuning
