"""`dspark set` and `dspark status`."""

from ._fleet import ask_each
from ._set import steer
from ._status import fleet_text, status, status_text
