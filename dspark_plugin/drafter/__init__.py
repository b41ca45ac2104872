"""A drafter's checkpoint, its dialects and their checks. Only `model` needs torch."""

from dspark_plugin.drafter._bundled import DRAFTER, TARGET
from dspark_plugin.drafter._checkpoint import Checkpoint
from dspark_plugin.drafter._config_checks import OWN_TARGET, Config, check_configs, text_config, token_ids
from dspark_plugin.drafter._description import Description
from dspark_plugin.drafter._dialects import describe_config, dialect_of
from dspark_plugin.drafter._findings import INCONCLUSIVE, SEVERITIES, Finding, exit_status, has_fault
from dspark_plugin.drafter._launch_check import check_launch
