"""What commands print and write."""

from dspark_plugin.support.reports._outputs import Output, of_format, page_titled, with_keys
from dspark_plugin.support.reports._pages import Chart, Heading, Part, page
from dspark_plugin.support.reports._tables import as_text, cell, with_progress
