"""`dspark profile`."""

from ._profile import learning_path, measure, saved_profile
