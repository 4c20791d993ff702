#!/usr/bin/env bash
# Run or resume every study of one folder here, then copy its results beside it.
#   experiments/rerun.sh headline [options of `kimijax ladder`]
set -euo pipefail
folder=$(dirname "$0")/${1:?name a folder of experiments/, such as headline}
shift
for file in "$folder"/*.yaml; do
  name=$(basename "$file" .yaml)
  out=runs/$(basename "$folder")/$name
  kimijax ladder "$file" --out "$out" "$@"
  # NAME.eval holds options with which to score the study's runs at long range.
  if [[ -f $folder/$name.eval ]]; then xargs kimijax eval "$out" < "$folder/$name.eval"; fi
  results=$folder/results/$name
  mkdir -p "$results"
  cp "$out"/{results.csv,verdict.json} "$results"
  # Only the figures and tables that the folder's page names.
  for figure in "$out"/report/*.{svg,md}; do
    if grep -qF "results/$name/$(basename "$figure")" "$folder/README.md"; then cp "$figure" "$results"; fi
  done
done
