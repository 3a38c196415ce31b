"""What PEFT needs to know of our models: where adapters go, and what is saved beside them."""

import json
import re
import sys
from typing import Any

import torch
from torch import Tensor, nn

# Each adapter gets its own copy of these, which trains or is fitted, and is saved with it.
_OWN = re.compile(
    r"(^|\.)(averaging|moments|statistics|token_head|token_counts|ngrams|review|fitted_keys)$"
    r"|^calibrator(\.\d+)?$"
)
_QUERY_OR_VALUE = re.compile(r"q|v|wqkv|in_proj", re.IGNORECASE)
_FITTED_KEYS = ("marker_token_ids", "review_branch_layers")  # of the config
_JSON_BYTES = 512


class Adaptable(nn.Module):
    """PEFT has no hook for a model, but it asks for `peft_config` first, and sets it last."""

    config: Any

    def _attentions(self) -> list[Any]:
        raise NotImplementedError

    @property
    def peft_config(self) -> dict[str, Any]:
        if "peft" in sys.modules:
            _offer_targets(self)
        if "_peft_config" not in self.__dict__:
            raise AttributeError("peft_config")
        return self.__dict__["_peft_config"]

    @peft_config.setter
    def peft_config(self, configs: dict[str, Any]) -> None:
        self.__dict__["_peft_config"] = configs
        for adapter, config in configs.items():
            _save_with_adapter(self, adapter, config)

    @peft_config.deleter
    def peft_config(self) -> None:
        del self.__dict__["_peft_config"]
        self._modules.pop("fitted_keys", None)

    def _refuse_adapted(self, action: str) -> None:
        if "_peft_config" in self.__dict__:
            raise ValueError(
                f"{action} changes the base model, which an adapter does not save; call it before "
                "get_peft_model and save that model, or after merge_and_unload"
            )

    def _refuse_prompts(self) -> None:
        """Prompt learning sets no `peft_config` here, and shows only in the head that it wraps."""
        wrapped = any(getattr(child, "modules_to_save", None) for child in self.children())
        if wrapped and "_peft_config" not in self.__dict__:
            raise ValueError(
                "the adapter learns prompts, which only its forward adds to the input; call that, "
                "or use an adapter inside the model, such as LoRA"
            )


class FittedKeys(nn.Module):
    """Carries the config's fitted keys in an adapter, which saves tensors alone."""

    json: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("json", torch.zeros(_JSON_BYTES, dtype=torch.uint8))


def _offer_targets(model: Adaptable) -> None:
    """The projections of queries and values, for a family that PEFT has no default for."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as defaults

    children = model._attentions()[0].named_children()
    names = [n for n, x in children if isinstance(x, nn.Linear) and _QUERY_OR_VALUE.match(n)]
    if names:
        defaults.setdefault(model.config.model_type, names)


def _save_with_adapter(model: Adaptable, adapter: str, config: Any) -> None:
    from peft.utils import _set_trainable

    given = list(config.modules_to_save or ())
    if config.inference_mode and "averaging" not in given:
        raise ValueError(
            f"the adapter {adapter!r} holds no position bias. Merge a stock model's adapter before "
            "converting, and give a new one inference_mode=False"
        )
    _remove_inner_adapters(model)
    if "fitted_keys" not in model._modules:
        model.fitted_keys = FittedKeys()
        model.register_state_dict_pre_hook(_pack)
        model.register_load_state_dict_post_hook(_unpack)
    own = [
        name
        for name, module in model.named_modules()
        if _OWN.search(name) and not isinstance(module, nn.ModuleList)
    ]
    # The last name is enough for PEFT, except for an entry of a list.
    names = sorted({x if x[-1].isdigit() else x.rpartition(".")[2] for x in own} - set(given))
    config.modules_to_save = given + names
    _set_trainable(model, adapter, names, inference_mode=config.inference_mode)


def _remove_inner_adapters(model: Adaptable) -> None:
    """Targets such as "all-linear" reach into our modules, where a loader would put no adapter."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    for path, own in list(model.named_modules()):
        if _OWN.search(path):
            for name, module in list(own.named_modules(prefix=path)):
                if isinstance(module, BaseTunerLayer):
                    model.set_submodule(name, module.get_base_layer())


def _pack(model: Any, *_: Any) -> None:
    if "fitted_keys" in model._modules:
        keys = {
            key: getattr(model.config, key) for key in _FITTED_KEYS if hasattr(model.config, key)
        }
        packed = json.dumps(keys).ljust(_JSON_BYTES).encode()
        model.fitted_keys.json.copy_(torch.tensor(list(packed)))


def _unpack(model: Any, _: Any) -> None:
    if "fitted_keys" in model._modules and model.fitted_keys.json.any():
        keys = json.loads(bytes(model.fitted_keys.json.tolist()))
        model.config.update({key: keys[key] for key in _FITTED_KEYS if key in keys})
