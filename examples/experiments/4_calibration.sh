#!/bin/sh
# ECE, AUC, Brier score and reliability diagrams, before and after calibration. Greedy and sampled traffic differ.
set -eu
usage="TARGET DRAFTER PROMPTS OUT_FOLDER"
target=${1?$usage} drafter=${2?$usage} prompts=${3?$usage} out=${4?$usage}

mkdir -p "$out"
for temperature in 0 1; do
    dspark calibrate --target "$target" --drafter "$drafter" --prompts "$prompts" --temperature "$temperature" \
        --out "$out/temperature-$temperature.json"
done
