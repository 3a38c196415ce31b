"""The error that the scripts print without a traceback."""


class DataError(ValueError):
    """Something that the user can cure, with a message that says how."""
