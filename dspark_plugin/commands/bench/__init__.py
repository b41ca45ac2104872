"""`dspark bench`. Private."""

from dspark_plugin.commands.bench._arms import added
from dspark_plugin.commands.bench._figures import Figures, Limits
from dspark_plugin.commands.bench._report import BenchReport
from dspark_plugin.commands.bench._run import Design, compare
