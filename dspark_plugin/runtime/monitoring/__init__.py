"""What a server says of itself: its start-up line, metrics and alarms."""

from dspark_plugin.runtime.monitoring._guard import GuardedController
from dspark_plugin.runtime.monitoring._metrics import Exporter, MetricUpdates
from dspark_plugin.runtime.monitoring._monitor import Monitor
from dspark_plugin.runtime.monitoring._scores import Scores, ece, score
from dspark_plugin.runtime.monitoring._startup import Mode, Scheduling, Startup
