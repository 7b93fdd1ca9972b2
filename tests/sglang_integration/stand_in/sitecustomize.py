"""Python runs this in every process that has this folder on its path, and so in those that SGLang spawns."""

import sys

from absent_libraries import Importer

sys.meta_path.insert(0, Importer())
