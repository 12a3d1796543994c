"""The exceptions that buildtool raises on purpose."""


class Error(Exception):
    """Any failure that buildtool reports. The message names the cause."""


class CancelledError(Error):
    """A call was stopped by `cancel()`."""


class CompileError(Error):
    """A model cannot be compiled as it stands."""


class GenerationError(Error):
    """Some prompts failed. `errors` has their causes by number, and `results` has every prompt's tokens so far."""

    def __init__(self, results: list[list[int]], errors: dict[int, Error]) -> None:
        super().__init__(results, errors)
        self.results, self.errors = results, errors

    def __str__(self) -> str:
        return "; ".join(f"prompt {number}: {error}" for number, error in list(self.errors.items())[:3])


class OutOfMemoryError(Error):
    """There is too little memory, or the KV cache has reached its limit."""


class UnsupportedError(Error):
    """This machine's CPU, GPU or driver cannot run a package."""


class UsageError(Error):
    """The request is at fault, not the build. The command line exits with status 2."""


class RecipeError(UsageError):
    """A recipe has mistakes. The message lists them all, each as `file:line:column: cause`."""
