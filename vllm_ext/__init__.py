"""The vLLM adapter. It has no public Python names: vLLM finds it through entry points."""
