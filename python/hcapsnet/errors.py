"""The exception for mistakes that the user can mend."""


class UsageError(ValueError):
    """Bad input or options. The command line prints the message alone, with no traceback."""
