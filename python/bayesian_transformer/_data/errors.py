"""The error that a command prints without a traceback."""


class DataError(ValueError):
    """Something that the user can cure, with a message that says how."""
