"""Prompt files, and from a prompt to its tokens."""

from ._reading import View, read_domains, read_prompts, some_of, spread
from ._rows import Chat, Completion, Prompt
from ._samples import PROMPTS
from ._tokens import all_lengthened, cannot_load, filler, lengthened, load_tokenizer, tokens_of
