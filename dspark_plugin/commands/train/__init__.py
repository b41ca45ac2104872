"""`dspark train`."""

from ._recipe import Recipe
from ._run import train
from ._store import Clock
