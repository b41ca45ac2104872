"""The logic behind the `dspark` subcommands. Private."""
