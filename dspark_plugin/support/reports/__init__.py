"""What commands print and write."""

from ._heartbeat import Heartbeat
from ._outputs import Output, of_format, page_titled, with_keys
from ._pages import Chart, Heading, Part, page
from ._tables import as_text, cell, progress, spinner, with_progress
