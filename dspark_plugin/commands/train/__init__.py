"""`dspark train`. Private."""

from dspark_plugin.commands.train._recipe import Recipe
from dspark_plugin.commands.train._run import train
from dspark_plugin.commands.train._store import Clock
