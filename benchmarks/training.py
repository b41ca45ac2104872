"""`dspark train` on a tiny reference target: against DeepSpec's drafter, with and without a head, and its memory.

    python -m benchmarks.training [--minutes 3]

Run it in either engine's environment. Exits 1 if a target is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tests.prompts import reference_prompts

PAIR = Path(__file__).parent.parent / "tests/data/reference-pairs/qwen3"


def dspark(command: str, *arguments: object) -> tuple[dict[str, Any], float]:
    """What it prints, and its peak memory in MiB."""
    line = [
        sys.executable,
        "-m",
        "dspark_plugin",
        command,
        f"--target={PAIR / 'target'}",
        "--json",
        *map(str, arguments),
    ]
    with subprocess.Popen(line, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        printed = process.stdout.read()
        return json.loads(printed), os.wait4(process.pid, 0)[2].ru_maxrss / 1024


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=3)
    minutes = parser.parse_args().minutes
    with tempfile.TemporaryDirectory() as name:

        def train(out: str, prompts: int, *more: str) -> tuple[dict[str, Any], float]:
            file = reference_prompts(Path(name, "prompts.json"), prompts)
            return dspark("train", f"--prompts={file}", f"--out={Path(name, out)}", *more)

        facts, _ = train("timed", 900, f"--minutes={minutes}")
        peaks = [train("markov", 900, "--steps=150")[1], train("many", 9000, "--steps=150")[1]]
        train("none", 900, "--steps=150", "--head=none")
        drafters = PAIR / "drafter-markov", *(Path(name, out) for out in ("timed", "markov", "none"))
        report, _ = dspark("eval", f"--prompts={PAIR / 'expected/drafter-markov.jsonl'}", "--drafter", *drafters)
        sampled, _ = dspark(
            "eval",
            f"--prompts={reference_prompts(Path(name, 'p.json'), 150)}",
            "--temperature=1",
            "--drafter",
            *drafters[2:],
        )
    theirs, ours = (run["accepted_length"] for run in report["runs"][:2])
    print(
        f"{facts['minutes']:.1f} minutes, {facts['steps']} steps: accepted length {ours:.2f}, DeepSpec's {theirs:.2f}"
    )
    print(f"Held-out ECE: {facts['held_out']['ece_before']:.1%}, and {facts['held_out']['ece_after']:.1%} calibrated")
    for run in (*report["runs"][2:], *sampled["runs"]):
        chances = " ".join(f"{chance:.2f}" for chance in run["conditional_acceptance"])
        print(f"{Path(run['drafter']).name} at T = {run['temperature']:g}: {run['accepted_length']:.2f}; {chances}")
    print(f"Peak memory: {peaks[0]:.0f} MiB, and {peaks[1]:.0f} with ten times the prompts")
    return int(ours < 0.9 * theirs or facts["held_out"]["ece_after"] > 0.02 or peaks[1] > 1.03 * peaks[0])


if __name__ == "__main__":
    sys.exit(main())
