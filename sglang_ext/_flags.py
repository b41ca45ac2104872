"""Each of the plugin's options as a flag."""

import argparse
import difflib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dspark_plugin.runtime import hook
from dspark_plugin.scheduler import Options
from dspark_plugin.support import InputError
from sglang_ext._paths import ARGS

_PREFIX = "speculative_dspark_"


def flag(option: str) -> str:
    return "--" + (_PREFIX + option).replace("_", "-")


@contextmanager
def in_flags() -> Iterator[None]:
    """An error about an option names its flag."""
    try:
        yield
    except InputError as error:
        options = "|".join(Options.model_fields)
        raise InputError(re.sub(f"'({options})'", lambda found: flag(found[1]), str(error))) from None


@hook(f"{ARGS}.add_cli_args", "parser")
def add_flags(original: Callable[[Any], None], parser: argparse.ArgumentParser) -> None:
    original(parser)
    group = parser.add_argument_group("dspark-plugin")
    for option, field in Options.model_fields.items():
        if flag(option) not in parser._option_string_actions:  # should SGLang take the name, it is SGLang's
            group.add_argument(flag(option), dest=f"dspark_plugin_{option}", metavar="VALUE", help=field.description)
    fail = parser.error

    def suggest(message: str) -> Any:
        if misspelt := re.match(r"unrecognized arguments:.*?(--speculative.dspark[\w-]*)", message):
            message += f" (did you mean {difflib.get_close_matches(misspelt[1], parser._option_string_actions)[0]}?)"
        fail(message)

    parser.error = suggest  # type: ignore[method-assign]


@hook(f"{ARGS}.from_cli_args", "args")
def keep_flags(original: Callable[..., Any], cls: type, args: argparse.Namespace) -> Any:
    """SGLang drops what is not one of its fields."""
    server_args = original(cls, args)
    given = {option: getattr(args, f"dspark_plugin_{option}", None) for option in Options.model_fields}
    if typed := {option: value for option, value in given.items() if value is not None}:
        vars(server_args)["_dspark_typed"] = typed
    return server_args
