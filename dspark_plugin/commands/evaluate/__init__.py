"""`dspark eval`."""

from ._contexts import by_context
from ._report import report_page, report_text
from ._runs import compare, record
