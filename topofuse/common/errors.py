"""The one exception that a script reports as a line of text, without a traceback."""

import sys


class UserError(ValueError):
    """A mistake in a flag or an input file. The message names the flag, file or row, and what to do."""


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr, flush=True)
