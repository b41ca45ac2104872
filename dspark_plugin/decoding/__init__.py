"""The reference decoder on Transformers. It needs torch. docs/reference.md lists the names that are public."""

from dspark_plugin.support import InputError

from ._decoder import Decoder, Generation
from ._plain import TOKENS_IN_A_PASS, Until
from ._policies import Policy, WholeCopies
from ._sampling import Sampling
from ._target import Prompt, Target
