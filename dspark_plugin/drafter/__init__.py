"""A drafter's checkpoint, its dialects and their checks. Only `model` needs torch."""

from ._bundled import DRAFTER, TARGET
from ._checkpoint import Checkpoint
from ._config_checks import (
    OWN_TARGET,
    Config,
    check_configs,
    check_length_limit,
    other_rope_keys,
    text_config,
    token_ids,
)
from ._description import Description
from ._dialects import attention_keys, backbone_keys, describe_config, dialect_of
from ._engine_keys import LeftToEngine
from ._families import engine_family, other_method, own_head
from ._findings import INCONCLUSIVE, SEVERITIES, Finding, Severity, exit_status, has_fault
from ._identity import check_target, fingerprint, weights_fingerprint
from ._launch_check import check_launch, describe_for
from ._window import WindowOption, added_window, length_limit, window_keys, with_window
