"""From a launch's options to a running controller, and the files that it keeps."""

from dspark_plugin.runtime.serving._cache import Key, fingerprint, profiles_folder
from dspark_plugin.runtime.serving._drill import DRILLS, choose_drill
from dspark_plugin.runtime.serving._graphs import Shape, added_shapes
from dspark_plugin.runtime.serving._start import STEPS_WORTH_SAVING, Settings, start_controller
from dspark_plugin.runtime.serving._writers import PAUSE_SECONDS
