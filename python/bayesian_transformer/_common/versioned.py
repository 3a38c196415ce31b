"""Puts a format version into a module's state dict."""

from typing import Any

import torch
from torch import Tensor, nn

FORMAT_VERSION = 1


class VersionedModule(nn.Module):
    """The version is a tensor, since safetensors drops PyTorch's own version metadata."""

    format_version: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("format_version", torch.tensor(FORMAT_VERSION))
        self.register_load_state_dict_pre_hook(_refuse_newer)

    def reset_parameters(self) -> None:
        """Gives the module its starting values again, as is needed after `to_empty`."""
        self.format_version.fill_(FORMAT_VERSION)


def _refuse_newer(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    version = state.get(f"{prefix}format_version")
    if version is not None and not version.is_meta and int(version) > FORMAT_VERSION:
        raise ValueError(
            f"the saved {type(module).__name__} has format version {int(version)}, but this "
            f"release reads up to {FORMAT_VERSION}. Upgrade bayes-kernels."
        )
