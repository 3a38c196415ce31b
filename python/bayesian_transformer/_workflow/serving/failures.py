"""Logs an unexpected error without the texts that caused it."""

import logging
import traceback

_LOGGER = logging.getLogger("bayesian_transformer.serving")


def log_failure(error: BaseException) -> None:
    """Its type and its frames. Its message, and those of its causes, may quote a text."""
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    _LOGGER.error("A request failed with %s (message withheld):\n%s", type(error).__name__, frames)
