"""Prompt files, and from a prompt to its tokens."""

from ._reading import Prompt, read_domains, read_prompts, spread
from ._samples import PROMPTS
from ._tokens import all_lengthened, cannot_load, filler, lengthened, load_tokenizer, tokens_of
