"""What a server says of itself: its start-up line, metrics and alarms."""

from ._metrics import Exporter, MetricUpdates, option_gauges
from ._monitor import Monitor
from ._scores import Scores, ece, score
from ._startup import Mode, Scheduling, StartCheck, Startup
