"""The engine-free core of dspark-plugin. docs/reference.md lists what is public."""

__version__ = "0.1.0"
