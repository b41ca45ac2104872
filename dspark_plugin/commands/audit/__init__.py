"""`dspark audit`: a running server against a plain one. Private."""

from dspark_plugin.commands.audit._audit import Audit
from dspark_plugin.commands.audit._clients import Client
from dspark_plugin.commands.audit._greedy import compare, tolerance
