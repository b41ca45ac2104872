"""`dspark audit`: a running server against a plain one."""

from ._audit import Audit
from ._clients import Client
from ._greedy import compare, tolerance
