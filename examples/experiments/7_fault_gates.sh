#!/bin/sh
# Gates before a rollout. It stops at the first that fails. The reference is the same model with no speculation.
set -eu
usage="TARGET DRAFTER PROMPTS URL REFERENCE_URL"
target=${1?$usage} drafter=${2?$usage} prompts=${3?$usage} url=${4?$usage} reference=${5?$usage}

dspark doctor
dspark doctor --target "$target" --drafter "$drafter" --prompts "$prompts"
for concurrency in 1 8; do
    dspark audit --url "$url" --reference-url "$reference" --prompts "$prompts" --concurrency "$concurrency"
done
