#!/usr/bin/env bash
# Run or resume the whole experiment, from the root of the clone.
set -euo pipefail
here=experiments/parl out=runs/parl

teach() { [[ -d $out/teacher/$1 ]] || kimijax swarm "$here/$2.yaml" --teach --out "$out/teacher/$1" "${@:3}"; }
teach wide wide
teach chain chain
teach short wide --set 'swarm.search={path: [next], items: [1, 3], size: 2048}'
teach long wide --set swarm.critical_steps=10 --set swarm.search.size=1024
[[ -d $out/tokenizer ]] || python $here/phrases.py $out/tokenizer $out/teacher/*/*.jsonl

for seed in 0 1 2; do kimijax train $here/sft.yaml --set seed=$seed --out $out/sft-$seed; done
kimijax ladder $here/study.yaml --out $out/study "$@"
for seed in 0 1 2; do python $here/measure.py $seed; done
python $here/tabulate.py
