"""`dspark bench`. Private."""
