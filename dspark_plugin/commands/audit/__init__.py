"""`dspark audit`: a running server against a plain one. Private."""
