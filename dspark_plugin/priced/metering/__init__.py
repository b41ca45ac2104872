"""The priced clock inside an engine's process."""

from ._meter import Meter, Pass, wrap_method
from ._program import link_to_users, priced_program
