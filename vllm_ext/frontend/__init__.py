"""The process that takes requests: it exports the metrics, and has the route for steering."""

from ._metrics import expect_reports
from ._route import open_route
