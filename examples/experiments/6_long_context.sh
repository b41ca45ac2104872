#!/bin/sh
# Simulated: where drafting stops paying as the context grows. SGLang's tables have no context term, so give one of ours.
set -eu
profile=${1?PROFILE [CONCURRENCIES]} loads=${2:-1,16,64}

for context in 512 4096 32768 131072; do
    dspark plan --sps "$profile" --context "$context" --concurrency "$loads"
done
