"""The command line. Results go to standard output and progress to standard error."""

from buildtool.cli.parser import main

__all__ = ["main"]
