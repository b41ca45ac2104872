"""Prompts for the tiny reference targets."""

import json
import random
from pathlib import Path

_NAMES = "ada bo cy dee eli fay gus hal ivy jo kai lu max ned oz pia"
_HEROES = "baker cat child dog dragon farmer fox ghost horse king owl pilot queen robot sailor wizard"


def reference_prompts(path: Path, count: int) -> Path:
    """Prompts of the three kinds that the reference targets know, in turn."""
    rng, rows = random.Random(0), []
    for domain in ("count", "record", "story") * (count // 3):
        prompt = {
            "count": f"count from {rng.randrange(60)} by {rng.randint(1, 2)}",
            "record": f"records for {' '.join(rng.sample(_NAMES.split(), 3))}",
            "story": f"tell a story about the {rng.choice(_HEROES.split())}",
        }
        rows.append({"prompt": prompt[domain], "domain": domain})
    path.write_text(json.dumps(rows))
    return path
