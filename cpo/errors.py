"""The failures that end in a short message instead of a traceback."""


class UserError(Exception):
    """Something the user can put right. The message names the cause and the remedy."""


class BadRow(Exception):
    """One row of the data cannot be used. It is named, counted and skipped."""


class BadLabel(BadRow):
    """A row's label is not of the expected form, which often means that no row's is."""


class Stopped(BaseException):
    """SIGTERM or Ctrl-C. The argument is the signal's number."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
