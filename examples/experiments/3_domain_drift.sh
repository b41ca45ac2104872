#!/bin/sh
# Fine-tune a drafter on a new domain, and see what it gains there and loses elsewhere. Test rows need a `domain`.
set -eu
usage="TARGET DRAFTER NEW_DOMAIN_PROMPTS TEST_PROMPTS OUT_FOLDER [STEPS]"
target=${1?$usage} drafter=${2?$usage} domain=${3?$usage} test=${4?$usage} out=${5?$usage} steps=${6:-200}

dspark train --target "$target" --init "$drafter" --prompts "$domain" --steps "$steps" --out "$out/tuned"
dspark eval --target "$target" --drafter "$drafter" "$out/tuned" --prompts "$test" --temperature 0,1 \
    --out "$out/report.html"
