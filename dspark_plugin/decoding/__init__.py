"""The reference decoder on Transformers. The names here are public, and need torch."""

from dspark_plugin.decoding._decoder import Decoder, Generation
from dspark_plugin.decoding._sampling import Sampling
from dspark_plugin.decoding._target import Prompt, Target
from dspark_plugin.support import InputError
