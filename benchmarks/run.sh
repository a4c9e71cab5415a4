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

compile() {
  nice -n 19 kgen build "${@:2}" --device none --jobs $((($(nproc) + 1) / 2)) --out "$out/generated/$1" >/dev/null
}

later_races() {
  "$1" matmuls "$specs/onednn" "$here/contractions.kgen" "$here/doubles.kgen"
  "$1" rows "$specs/tt-torch" "$here/transposes.kgen" "$here/rowwise.kgen"
  "$1" untuned "$out/specs" "$here/matmul-sweep.kgen" --no-tuning
  "$1" fresh "$out/fresh/matmuls.kgen" "$out/fresh/convolutions.txt" --no-tuning
}

python "$here/derive.py" "$out/specs" "${@:2:1}"
python "$here/shapes.py" "$out/fresh" 11
# cuDNN's searches keep one core busy for long. Half of the cores meanwhile compile what the later races need.
later_races compile &
race convolutions "${@:3:1}" "$here/conv-dense.kgen"
wait
later_races race
race compiled "$here/rowwise.kgen" --only 'fused_*' --compile
echo "== [${SECONDS}s] done"
