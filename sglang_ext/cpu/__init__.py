"""The opt-in CPU back end for the official SGLang wheel. It knows nothing of the adapter. Private."""
