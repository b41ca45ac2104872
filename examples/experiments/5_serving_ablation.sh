#!/bin/sh
# Measure plain decoding, each fixed length, the engine's own trimming and the plugin, from light load to heavy. Then
# simulate the policies that no engine runs, on costs and rounds from that engine.
set -eu
usage="TARGET DRAFTER OUT_FOLDER [CONCURRENCIES]"
target=${1?$usage} drafter=${2?$usage} out=${3?$usage} loads=${4:-1,4,16}

mkdir -p "$out"
dspark bench --target "$target" --drafter "$drafter" --concurrency "$loads" --out "$out"
dspark profile --target "$target" --drafter "$drafter" --concurrency "$loads" --out "$out/costs.json" \
    --trace "$out/rounds.jsonl"
dspark plan --sps "$out/costs.json" --trace "$out/rounds.jsonl" --concurrency "$loads"
