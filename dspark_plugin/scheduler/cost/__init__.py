"""The step-time model, its fit, and profile files. Private."""
