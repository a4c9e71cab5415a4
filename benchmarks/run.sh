#!/usr/bin/env bash
# Makes the races of docs/performance.md, on a GPU: benchmarks/run.sh DIR [BENCHDNN_FILE CONV_COMMANDS]
# The two files are other projects' lists of problems; without them, their rows are left out.
set -uo pipefail
here=$(cd "$(dirname "$0")" && pwd)
specs=$here/../specs
out=$1

race() {
  echo "== [${SECONDS}s] $1"
  kgen bench "${@:2}" --no-edges --out "$out/generated/$1" --json "$out/$1.json"
}

python "$here/derive.py" "$out/specs" "${@:2:1}"
race matmuls "$specs/onednn" "$here/contractions.kgen"
race convolutions "${@:3:1}" "$here/conv-dense.kgen"
race rows "$specs/tt-torch" "$here/transposes.kgen" "$here/rowwise.kgen"
race untuned "$out/specs" "$here/matmul-sweep.kgen" --no-tuning
race compiled "$here/rowwise.kgen" --only 'fused_*' --compile
