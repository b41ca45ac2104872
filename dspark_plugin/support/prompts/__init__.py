"""Prompt files, and from a prompt to its tokens."""

from ._kinds import Answer, Api, ApiRequest, Completion, Exchange, Prompt
from ._reading import View, read_domains, read_exchanges, read_prompts, some_of, spread
from ._routes import Convert, Refused, installed_engine, serve_conversions
from ._samples import PROMPTS
from ._tokens import (
    all_lengthened,
    answer_tokens,
    cannot_load,
    filler,
    lengthened,
    load_tokenizer,
    tokens_by_route,
    tokens_of,
)
