"""In SGLang's scheduler: it starts the planner, gives it each batch, and tells it what was verified."""
