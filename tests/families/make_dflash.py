"""Writes a tiny DFlash drafter that drafts from its masks alone, which is the only layout that stock SGLang has.

python -m tests.families.make_dflash
"""

import shutil
import tempfile
from pathlib import Path

from dspark_plugin.cli import main
from tests.families.data import DFLASH_FROM_MASKS, dflash
from tests.support import PAIRS, with_config

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        keys = {"mask_token_id": 4, "target_layer_ids": [0, 1, 2], "sample_from_anchor": False}
        dflash(folder / "from-anchor")
        start = with_config(folder / "from-anchor", folder / "start", dflash_config=keys)
        given = {"target": PAIRS / "qwen3/target", "prompts": PAIRS / "qwen3/expected/drafter-markov.jsonl"}
        given |= {"init": start, "out": folder / "out", "steps": 60, "temperature": 0, "learning-rate": 0.002}
        assert main(["train", "--max-new-tokens=96", *(f"--{key}={value}" for key, value in given.items())]) == 0
        DFLASH_FROM_MASKS.mkdir(exist_ok=True)
        for file in ("config.json", "model.safetensors"):
            shutil.copy(folder / "out" / file, DFLASH_FROM_MASKS)
