"""The loads on which speculation is most likely to lose: chat, many users, poor drafters, sampling, long prompts.

It exits 1 if the plugin is under 0.98 of any other arm, or if its own estimate is off by more than 0.1.
"""

import sys

from benchmarks.loads import NO_COPY, Load, main
from dspark_plugin.commands.bench import CONTROL

LOADS = (
    Load("mixed", 1, [NO_COPY, "stock", "stock-3"]),
    Load("chat", 1, [NO_COPY, CONTROL], ["chat"]),
    Load("mixed", 8, [NO_COPY, "stock", "stock-2"]),
    Load("mixed", 16, [NO_COPY, "stock", "stock-2"]),
    Load("chat", 16, [CONTROL], ["chat"]),
    Load("sampled", 8, ["stock-2"], temperature=0.7),
    Load("sampled", 1, ["stock", "stock-3"], temperature=0.7),
    Load("sampled-maths-code", 1, ["stock", "stock-sampled"], ["math", "code"], temperature=0.7),
    Load("long", 1, ["stock-2"], context=4000),
    Load("useless", 1, [CONTROL], drafter="useless"),
    Load("useless", 8, [CONTROL], drafter="useless"),
    Load("weak", 8, ["stock-2"], drafter="weak"),
)

if __name__ == "__main__":
    sys.exit(main(LOADS, __doc__))
