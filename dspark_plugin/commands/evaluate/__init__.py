"""`dspark eval`."""

from dspark_plugin.commands.evaluate._report import report_page, report_text
from dspark_plugin.commands.evaluate._runs import compare, record
