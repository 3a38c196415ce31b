"""The transformers that are compared, behind one interface."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bayesian_transformer._workflow.recipe import classifier_config, new_classifier
from bayesian_transformer._workflow.scoring import device_of, in_batches
from bayesian_transformer.hf._models.ngrams import NgramPath
from bayesian_transformer.learned_permutations import LearnedPermutationGenerator
from benchmarks._imdb.data import Corpus
from benchmarks._imdb.recipe import Recipe
from benchmarks._imdb.standard import StandardClassifier

# What each Bayesian network changes in the config.
_VARIANTS: dict[str, dict[str, Any]] = {
    "bayesian": {},
    "sampled": {"use_learned_permutations": False},
    "plain": {},
    "pairs": {},
    "adversarial": {},
    "true_order": {"use_learned_permutations": False, "k_permutations": 1, "permutation_spread": 0},
}
NAMES = (*_VARIANTS, "standard")


def build(
    name: str, recipe: Recipe, corpus: Corpus, texts: list[Tensor], seed: int, device: str
) -> Any:
    """`texts` are those that it will train on."""
    torch.manual_seed(seed)
    config = classifier_config(recipe, corpus.tokenizer, corpus.classes, **_VARIANTS.get(name, {}))
    network: Any
    if name == "standard":
        network = StandardClassifier(config, recipe.positions == "sinusoidal")
        network.out_proj.weight.detach().mul_(recipe.attention_gain)
    else:
        network = new_classifier(recipe, config)
    if recipe.max_pairs:
        config.n_pairs = network.embeddings.fit_pairs(texts, recipe.max_pairs)
    return network.to(device)


def single_pass(network: Any, texts: list[Tensor]) -> Tensor:
    """(N, classes) logits from `forward`. A Bayesian network also works out its own uncertainty."""
    if isinstance(network, StandardClassifier):
        return _in_batches(network, texts, lambda *batch: network(*batch).logits)
    return _in_batches(network, texts, lambda *batch: network(*batch, None, None, True).logits)


def dropout_passes(network: StandardClassifier, texts: list[Tensor], passes: int) -> Tensor:
    return _in_batches(network, texts, lambda ids, real: network.dropout_passes(ids, real, passes))


def score(network: Any, texts: list[Tensor]) -> dict[str, Tensor]:
    """Uncalibrated `pass_logits` (N, passes, classes), and a Bayesian network's other scores."""
    if isinstance(network, StandardClassifier):
        return {"pass_logits": single_pass(network, texts).unsqueeze(1)}
    device = device_of(network)  # On the CPU, its small default keeps the k passes in cache.
    size = {} if device.type == "cpu" else {"batch_tokens": batch_tokens(device)}
    out = network.predict(texts, **size)
    kept = ("pass_logits", "logits", "layer_uncertainty", "unfamiliarity")
    return {name: out[name].cpu() for name in kept if name in out}


def with_ngrams(network: Any, path: NgramPath, mix: Tensor) -> Any:
    if isinstance(network, StandardClassifier):
        network.ngrams = path.to(device_of(network))
    else:
        network._set_ngrams(path)
    network.ngrams.mix.copy_(mix)
    return network


def permutation_facts(network: Any) -> dict[str, Any]:
    """Nothing, unless the network learns its permutations."""
    for module in network.modules():
        if isinstance(module, LearnedPermutationGenerator):
            return {"permutations": module.get_permutation_quality_metrics()}
    return {}


def batch_tokens(device: torch.device | str) -> int:
    """On the CPU, 16,384 was the standard model's fastest of the sizes tried from 2,048 up."""
    return 16384 if torch.device(device).type == "cpu" else 65536


def _in_batches(network: nn.Module, texts: list[Tensor], run: Callable[..., Tensor]) -> Tensor:
    return in_batches(network, texts, run, batch_tokens(device_of(network)))
