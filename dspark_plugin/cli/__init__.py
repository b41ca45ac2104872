"""The `dspark` command: argument parsing and printing. Subcommands import their logic only when they run."""

import argparse
import importlib
import io
import signal
import sys
from collections.abc import Sequence

from dspark_plugin import __version__
from dspark_plugin.support import EngineError, InputError

COMMANDS = (
    "demo",
    "doctor",
    "status",
    "set",
    "audit",
    "generate",
    "profile",
    "plan",
    "bench",
    "train",
    "calibrate",
    "eval",
    "path",
)


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 fine, 1 a fault was found, 2 unusable input."""
    parser = argparse.ArgumentParser(prog="dspark", description="Confidence-scheduled DSpark speculative decoding.")
    parser.add_argument("--version", action="version", version=f"dspark-plugin {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for name in COMMANDS:
        command = importlib.import_module(f"{__name__}._{name}")
        command.add_arguments(own := commands.add_parser(name, help=command.__doc__, description=command.__doc__))
        own.set_defaults(run=command.run)
    args = parser.parse_args(argv)

    for stop in (signal.SIGTERM, signal.SIGHUP):  # unwind as for Ctrl-C, so that no engine is left running
        signal.signal(stop, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the locale cannot
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return args.run(args)
    except (InputError, EngineError) as error:
        print(f"dspark {args.command}: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        sys.stdout = sys.stderr  # or Python would try again to flush it on the way out
        return 0
