"""The checks that run at an engine's start."""

from collections.abc import Callable

from dspark_plugin.drafter._checkpoint import Checkpoint
from dspark_plugin.drafter._config_checks import OWN_TARGET, Config, check_configs
from dspark_plugin.drafter._description import Description, size_misfits
from dspark_plugin.drafter._dialects import describe_config, dialect_of
from dspark_plugin.drafter._engine_keys import LeftToEngine
from dspark_plugin.support import InputError


def check_launch(
    drafter: Checkpoint, target: Config, *, dtype: str, block_size: int, warn: Callable[..., None]
) -> None:
    """Only a drafter that could not take the target's states at all stops the launch."""
    try:  # SGLang gives even a folder a revision
        config = (Checkpoint(drafter.name) if drafter.is_local else drafter).config()
        description = describe_config(config, drafter.name)
    except Exception:  # the adapter has warned of it, or only the engine knows this drafter, or can fetch it
        return
    for key, misfit in size_misfits(description, target).items():
        # An engine may pad a vocabulary, and a target with several residual streams hands over all of them.
        if key == "num_hidden_layers" or (key == "hidden_size" and not target.get("hc_mult")):
            raise InputError(f"{drafter.name} {misfit}. {OWN_TARGET}")
    for finding in check_configs(description, config, target, dtype=dtype, block_size=block_size):
        warn("DSpark (%s): %s", finding.check, finding)


def describe_for(engine: str, config: Config, source: object, warn: Callable[..., None]) -> Description | None:
    """None for what is left to the engine: DeepSeek-V4, drafters of its own, and a config that we cannot read."""
    try:
        return None if dialect_of(config) in (None, "deepseek-v4") else describe_config(config, source)
    except InputError as error:
        if isinstance(error, LeftToEngine) and error.engine != engine:
            raise InputError(f"{error}. {engine} would ignore it, so serve this drafter with {error.engine}") from None
        warn("%s. %s reads this drafter as it would without dspark-plugin.", error, engine)
        return None
