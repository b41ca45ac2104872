"""`dspark train`. Private."""
