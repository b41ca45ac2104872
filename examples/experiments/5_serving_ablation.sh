#!/bin/sh
# Measure step costs and record rounds in a real engine. Then simulate every policy on them, from light load to heavy.
set -eu
usage="TARGET DRAFTER OUT_FOLDER [CONCURRENCIES]"
target=${1?$usage} drafter=${2?$usage} out=${3?$usage} loads=${4:-1,4,16}

mkdir -p "$out"
dspark profile --target "$target" --drafter "$drafter" --concurrency "$loads" --out "$out/costs.json" \
    --trace "$out/rounds.jsonl"
dspark plan --sps "$out/costs.json" --trace "$out/rounds.jsonl" --concurrency "$loads"
