"""`dspark doctor`."""

from dspark_plugin.commands.doctor._examination import Examination
from dspark_plugin.commands.doctor._serving import ServingCheck
from dspark_plugin.commands.doctor._text import report_text
