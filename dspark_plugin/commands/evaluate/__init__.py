"""`dspark eval` and `dspark calibrate`: judging a drafter by its rounds. Private."""
