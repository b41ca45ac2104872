#!/bin/sh
# Two drafters with equal training: one with a Markov head, and one with none (DFlash). Compare them by position.
set -eu
usage="TARGET TRAINING_PROMPTS TEST_PROMPTS OUT_FOLDER [STEPS]"
target=${1?$usage} training=${2?$usage} test=${3?$usage} out=${4?$usage} steps=${5:-500}

for head in vanilla none; do
    dspark train --target "$target" --prompts "$training" --head "$head" --steps "$steps" --out "$out/$head"
done
dspark eval --target "$target" --drafter "$out/vanilla" "$out/none" --prompts "$test" --out "$out/report.html"
