"""Draft sources: the ways to propose tokens, and what each is learned to be worth."""

from ._source import DrafterSource, DraftSource, LookupSource
from ._sources import Expected, Sources
from ._trees import guessed_surplus
