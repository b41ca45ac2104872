"""`dspark doctor`."""

from ._examination import Examination
from ._serving import ServingCheck
from ._text import report_text
