import sys

from dspark_plugin.cli import main

sys.exit(main())
