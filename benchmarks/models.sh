#!/usr/bin/env bash
# Races the kernels of whole models, on a GPU: benchmarks/models.sh DIR [TABLE...] [OPTION...]
# With no table named, all are raced. Options go to `kgen bench`: --grad adds the backward passes.
# Tables that are named together and have the same peers share one race, and so start PyTorch and Inductor once.
set -uo pipefail
here=$(cd "$(dirname "$0")" && pwd)
out=$1
shift
known=(graphs indices attention variants quantised experts) tables=()
while [ $# -gt 0 ] && [[ $1 != -* ]]; do tables+=("$1") && shift; done
[ ${#tables[@]} -gt 0 ] || tables=("${known[@]}")

compiled=() plain=() parts=()
for table in "${tables[@]}"; do
  case $table in
  graphs) compiled+=("$here/graphs.kgen") parts=("$here/graph-parts.kgen") ;;
  indices) compiled+=("$here/indices.kgen") ;;
  attention) plain+=("$here/attention.kgen" "$here/decoding.kgen") ;;
  variants) compiled+=("$here/attention-variants.kgen") ;;
  quantised) plain+=("$here/quantised.kgen") ;;
  experts) compiled+=("$here/experts.kgen") ;;
  *) echo "there is no table $table; there are ${known[*]}" >&2 && exit 2 ;;
  esac
done
mkdir -p "$out"
name=$(IFS=- && echo "${tables[*]}")
status=0

race() {
  echo "== [${SECONDS}s] $1"
  python -m kgen bench "${@:2}" --no-edges --out "$out/generated/$1" --json "$out/$1.json" || status=1
}

if [ ${#compiled[@]} -gt 0 ]; then
  # Inductor keeps most cores busy at first. The rest meanwhile compile kgen's kernels.
  nice -n 19 python -m kgen build "${compiled[@]}" "${plain[@]}" "${parts[@]}" --device none --out "$out/generated/ahead" >/dev/null &
  race "models-compiled-$name" "${compiled[@]}" --compile --no-autotune "$@"
  wait
fi
[ ${#plain[@]} = 0 ] || race "models-$name" "${plain[@]}" "$@"
if [ ${#parts[@]} -gt 0 ]; then # they need no peer
  python -m kgen build "${parts[@]}" --device gpu --out "$out/generated/parts" --json "$out/parts.json" || status=1
fi
echo "== [${SECONDS}s] done"
exit $status
