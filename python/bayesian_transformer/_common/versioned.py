"""Puts a format version into a module's state dict, and upgrades older ones as they load."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn


class VersionedModule(nn.Module):
    """The version is a tensor, since safetensors drops PyTorch's own version metadata."""

    format_version: Tensor
    _FORMAT_VERSION: ClassVar[int] = 1

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("format_version", torch.tensor(self._FORMAT_VERSION))

    def reset_parameters(self) -> None:
        """Gives the module its starting values again, as is needed after `to_empty`."""
        self.format_version.fill_(self._FORMAT_VERSION)

    def _stored_version(self, state: dict[str, Any], prefix: str) -> int:
        version = state.get(f"{prefix}format_version")
        return self._FORMAT_VERSION if version is None or version.is_meta else int(version)

    def _prepare_to_load(self, state: dict[str, Any], prefix: str, version: int) -> None:
        """Upgrades or refuses the entries of this module and those below it, before any loads."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        version = self._stored_version(state, prefix)
        if version > self._FORMAT_VERSION:
            raise ValueError(
                f"the saved {type(self).__name__} has format version {version}, but this "
                f"release reads up to {self._FORMAT_VERSION}. Upgrade bayes-kernels."
            )
        self._prepare_to_load(state, prefix, version)
        if version < self._FORMAT_VERSION:
            state[f"{prefix}format_version"] = torch.tensor(self._FORMAT_VERSION)
        super()._load_from_state_dict(state, prefix, *rest)
