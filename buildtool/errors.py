"""The exceptions that buildtool raises on purpose."""


class Error(Exception):
    """Any failure that buildtool reports. The message names the cause."""


class CompileError(Error):
    """A model cannot be compiled as it stands."""
