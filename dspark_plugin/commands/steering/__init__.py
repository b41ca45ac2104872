"""`dspark set` and `dspark status`."""

from ._set import steer
from ._status import status, status_text
