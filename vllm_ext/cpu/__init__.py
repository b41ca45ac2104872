"""Runs the official vLLM wheel on a CPU, when DSPARK_CPU asks for it. It knows nothing of the adapter."""
