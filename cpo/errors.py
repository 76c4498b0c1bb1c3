"""The failures that end in a short message instead of a traceback."""

import re


class UserError(Exception):
    """Something the user can put right. The message names the cause and the remedy."""

    def _render_traceback_(self) -> list[str]:
        """What a notebook shows: the message alone, with the flags spelled as keywords unless it holds a command."""
        message = str(self)
        if not re.search(r"(\.py|cpo \w+) --", message):
            message = re.sub(r"(?<![\w-])--(\w[\w-]*)", lambda flag: flag[1].replace("-", "_"), message)
        return [f"Error: {message}"]


class BadRow(Exception):
    """One row of the data cannot be used. It is named, counted and skipped."""


class BadLabel(BadRow):
    """A row's label is not of the expected form, which often means that no row's is."""


class Stopped(BaseException):
    """SIGTERM or Ctrl-C. The argument is the signal's number."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
