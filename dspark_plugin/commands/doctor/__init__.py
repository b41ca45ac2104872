"""`dspark doctor`, and its cheap checks that also run at an engine's start. Private."""
