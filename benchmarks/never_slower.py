"""The loads on which speculation is most likely to lose: chat, many users, poor drafters, sampling, long prompts.

Each is repeated until a second plain server is within 0.02 of the first, with its whole interval.
It exits 1 if the plugin is under 0.98 of any other arm, or if its own estimate is off by more than 0.1 or has the wrong
sign where the measured one is clear.
"""

import sys

from benchmarks.loads import Load, main
from dspark_plugin.commands.bench import CONTROL

_OVER_THE_DEFAULT = {"": 0.98, "stock": 1.05, "stock-sampled": 0.98}

LOADS = (
    Load("mixed", 1, [CONTROL, "stock", "stock-3"]),
    Load("chat", 1, [CONTROL, "stock-2"], ["chat"]),
    Load("mixed", 8, [CONTROL, "stock-2", "stock-1"]),
    Load("mixed", 16, [CONTROL, "stock-2", "stock-1"]),
    Load("chat", 16, [CONTROL, "stock-1"], ["chat"]),
    Load("sampled", 8, [CONTROL, "stock-2"], temperature=0.7),
    Load("long", 1, [CONTROL, "stock-2"], context=4000),
    Load("sampled", 1, [CONTROL, "stock", "stock-3"], temperature=0.7),
    Load("sampled-maths-code", 1, [CONTROL, "stock", "stock-sampled"], ["math", "code"], 0.7, least=_OVER_THE_DEFAULT),
    Load("useless", 1, [CONTROL, "stock-1"], drafter="useless"),
    Load("useless", 8, [CONTROL, "stock-1"], drafter="useless"),
    Load("weak", 8, [CONTROL, "stock-2"], drafter="weak"),
)

if __name__ == "__main__":
    sys.exit(main(LOADS, __doc__))
