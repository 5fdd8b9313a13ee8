"""Run the plugin's module by importing it. Python then keeps its bytecode, where it compiles a script on every run."""

import os
import sys

sys.dont_write_bytecode = False
sys.path.insert(0, os.path.normpath(os.path.join(os.path.realpath(__file__), *[os.pardir] * 5)))

from memory_dream import main  # noqa: E402

sys.exit(main())
