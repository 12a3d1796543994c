"""`python -m buildtool`."""

import os
import sys

# -m makes the current folder importable. The `buildtool` command does not, and the two must build the same thing.
if sys.path[0] == os.getcwd() != os.path.dirname(os.path.dirname(__file__)) and not sys.flags.safe_path:
    del sys.path[0]

from buildtool.cli import main

raise SystemExit(main())
