"""A drafter's checkpoint, its dialects and their checks. Only `model` needs torch."""

from ._bundled import DRAFTER, TARGET
from ._checkpoint import Checkpoint
from ._config_checks import OWN_TARGET, Config, check_configs, check_length_limit, text_config, token_ids
from ._description import Description
from ._dialects import backbone_keys, describe_config, dialect_of
from ._families import engine_family
from ._findings import INCONCLUSIVE, SEVERITIES, Finding, exit_status, has_fault
from ._launch_check import check_launch, describe_for
from ._window import WindowOption, added_window, length_limit, window_keys, with_window
