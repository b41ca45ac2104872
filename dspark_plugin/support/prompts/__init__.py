"""Prompt files, and from a prompt to its tokens."""

from dspark_plugin.support.prompts._reading import Prompt, read_domains, read_prompts, spread
from dspark_plugin.support.prompts._samples import PROMPTS
from dspark_plugin.support.prompts._tokens import cannot_load, load_tokenizer, tokens_of
