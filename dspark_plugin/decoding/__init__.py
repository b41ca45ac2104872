"""The reference decoder on Transformers. The names here are public, and need torch."""

from dspark_plugin.support import InputError

from ._decoder import Decoder, Generation
from ._sampling import Sampling
from ._target import Prompt, Target
