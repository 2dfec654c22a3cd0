"""How mistakes and warnings reach the user."""

import os
import sys
import traceback

TRACEBACK_VARIABLE = "TOPOFUSE_TRACEBACK"


class UserError(ValueError):
    """A mistake in a setting or an input file. The message names the setting, file or row, and what to do."""

    with_flags: str | None = None  # the message as a script would put it, where it has been reworded for Python


class LeftOut(UserError):
    """A row that is sound, and that training leaves out on purpose. It does not count towards --max-skipped."""


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr, flush=True)


def explain(error: Exception) -> str:
    """The message of an error that is reported in one line. With TOPOFUSE_TRACEBACK=1 its traceback is printed too."""
    if os.environ.get(TRACEBACK_VARIABLE, "0") not in ("", "0"):
        traceback.print_exception(error)
    elif not isinstance(error, UserError):  # it may come from the user's own code
        return f"{error} (set {TRACEBACK_VARIABLE}=1 to see where)"
    return getattr(error, "with_flags", None) or str(error)
