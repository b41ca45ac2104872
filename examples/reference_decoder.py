"""Two policies of the reference decoder on one prompt: the same text, with fewer drafts verified."""

from pathlib import Path

from dspark_plugin.decoding import Decoder

drafter = Path(__file__).parent.parent / "dspark_plugin/drafter/smollm2"
decoder = Decoder("HuggingFaceTB/SmolLM2-135M-Instruct", drafter)

for policy in ("fixed", "threshold"):
    [result] = decoder.generate(["Write a python function to add two numbers."], max_new_tokens=32, policy=policy)
    accepted, verified = sum(result.accepted_drafts_per_round), sum(result.verified_drafts_per_round)
    print(f"{policy}: {accepted} of {verified} verified drafts accepted: {result.text!r}")
