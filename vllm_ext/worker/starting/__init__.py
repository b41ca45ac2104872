"""What a worker does before it serves. The engine core calls most of these on every worker."""

from ._checking import check_steps
from ._fallback import guard_worker, retreat
from ._ready import Readiness, get_ready
from ._timing import time_steps
