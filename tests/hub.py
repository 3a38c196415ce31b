"""Load from the Hugging Face hub in tests: skip when offline, but never in CI."""

import functools
import os

import pytest


def from_pretrained(loader, name, **kwargs):
    """`loader.from_pretrained(name, **kwargs)`, from the local cache if the hub is out of reach."""
    in_ci = bool(os.environ.get("CI"))
    error = _hub_error(name, timeout=30 if in_ci else 3)
    if error is None:
        return loader.from_pretrained(name, **kwargs)
    try:
        return loader.from_pretrained(name, local_files_only=True, **kwargs)
    except (OSError, ValueError):
        give_up = pytest.fail if in_ci else pytest.skip
        give_up(f"{name} is not cached and cannot be downloaded: {error}")


@functools.cache
def _hub_error(name, timeout):
    """Why the model is out of reach, or None. One request, where a download would retry."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=timeout)
    except Exception as error:  # The types depend on the hub client's HTTP library.
        return f"{type(error).__name__}: {error}"
    return None
