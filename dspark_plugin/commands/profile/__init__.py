"""`dspark profile`."""

from dspark_plugin.commands.profile._profile import in_format, learning_path, measure, saved_profile
