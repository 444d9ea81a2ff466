"""Exceptions that describe invalid input, or a request to stop."""


class InputError(Exception):
    """An error that the user can correct. The command line prints it without a traceback.

    The message says what is wrong, how often, where, and what to do.
    """


class SlideError(Exception):
    """One slide cannot be used. It is excluded with this message, and the command continues."""


class CorruptPixelsError(SlideError):
    """A part of a slide cannot be decoded. The other parts may be intact."""


class TerminationRequested(BaseException):
    """The job received SIGTERM, and has saved its training state. The command exits with 143.

    Like `KeyboardInterrupt`, it is not an `Exception`, so `except Exception` does not catch it.
    """
