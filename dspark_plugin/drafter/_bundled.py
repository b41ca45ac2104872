"""The drafter that ships in the wheel, and the target that it was trained for."""

from pathlib import Path

DRAFTER = Path(__file__).parent / "smollm2"
TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
