import sys

from kvpack.cli.main import main

sys.exit(main())
