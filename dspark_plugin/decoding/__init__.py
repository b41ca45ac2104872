"""The reference decoder on Transformers. The names here are public, and need torch."""

from dspark_plugin.support._errors import InputError
from dspark_plugin.decoding._decoder import Decoder, Generation
from dspark_plugin.decoding._sampling import Sampling

__all__ = ["Decoder", "Generation", "InputError", "Sampling"]
