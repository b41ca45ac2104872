"""What vLLM's drafter classes lack. It runs in the workers."""

from ._heads import register_models
