"""Asks one question under several orders, and averages the answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from string import ascii_uppercase
from typing import Any

import torch
from torch import Tensor

from bayes_kernels._private import limits
from bayesian_transformer._common.decomposition import decompose_uncertainty
from bayesian_transformer.order_averaging._orders import Order, draw_orders
from bayesian_transformer.order_averaging._scoring import candidate_probs


@dataclass(frozen=True, eq=False)
class OrderAverage:
    """An answer averaged over k orders, as CPU tensors.

    Attributes:
        probs: (C,) the mean of `per_order`.
        per_order: (k, C) each order's probabilities, normalised over the C answers.
        orders: (k, n) `orders[m, s]` is the index of the item in slot s of prompt m.
        uncertainty: Scalars in nats. `total` is the entropy of `probs`, `aleatoric` the mean
            entropy of `per_order`, and `epistemic` their difference, which order causes.
    """

    probs: Tensor
    per_order: Tensor
    orders: Tensor
    uncertainty: dict[str, Tensor]


def average_over_orders(
    model: Any,
    tokenizer: Any,
    *,
    items: Sequence[str],
    query: str,
    candidates: Sequence[str],
    prefix: str = "",
    separator: str = "\n",
    k: int = 20,
    seed: int = 0,
    balanced: bool = False,
    batch_size: int = 8,
) -> OrderAverage:
    """Average the candidates' probabilities over `k` distinct orders of `items`.

    The prompt is `prefix + separator.join([*items, query])`. A candidate's weight is the model's
    probability of `prompt + candidate`, tokenised as one text.

    Args:
        model: A Hugging Face causal language model. It runs in eval mode and is left as it was.
        tokenizer: The model's tokenizer.
        items: Exchangeable texts, such as demonstrations or passages.
        query: The text after the items.
        candidates: Answers of any length, each with its leading space if it needs one.
        prefix: The text before the items. No separator follows it.
        separator: The text after each item.
        k: The number of orders. If there are no more than `k`, each is used once.
        seed: Chooses the orders; global random state is neither used nor changed.
        balanced: Put each item in each slot equally often (to within one, unless `k` is a
            multiple of the number of items).
        batch_size: The most orders that run at once.
    """
    items = _as_texts("items", items)
    candidates = _as_answers("candidates", candidates)
    _check_strings(query=query, prefix=prefix, separator=separator)
    _check_settings(k, seed, batch_size)
    orders = draw_orders(len(items), k, int(seed), balanced)
    prompts = [prefix + separator.join([*(items[i] for i in order), query]) for order in orders]
    return _average(candidate_probs(model, tokenizer, prompts, candidates, batch_size), orders)


def average_over_option_orders(
    model: Any,
    tokenizer: Any,
    *,
    question: str,
    options: Sequence[str],
    query: str = "Answer:",
    labels: Sequence[str] | None = None,
    prefix: str = "",
    separator: str = "\n",
    k: int = 20,
    seed: int = 0,
    balanced: bool = False,
    batch_size: int = 8,
) -> OrderAverage:
    """Average the answer to a multiple-choice question over `k` orders of its options.

    The prompt is `prefix + separator.join([question, "A. ...", "B. ...", ..., query])` and the
    model chooses among " A", " B", ... (with no space if the prompt ends in white space). `labels`
    replaces the letters. Column c of the result is `options[c]`, whichever label it had. The other
    arguments are those of `average_over_orders`.
    """
    options = _as_texts("options", options)
    labels = _as_answers("labels", [*ascii_uppercase[: len(options)]] if labels is None else labels)
    if len(labels) != len(options):
        raise ValueError(f"labels must name each of the {len(options)} options, got {labels!r}")
    _check_strings(question=question, query=query, prefix=prefix, separator=separator)
    _check_settings(k, seed, batch_size)
    orders = draw_orders(len(options), k, int(seed), balanced)
    menus = [[f"{labels[slot]}. {options[i]}" for slot, i in enumerate(order)] for order in orders]
    prompts = [prefix + separator.join([question, *menu, query]) for menu in menus]
    space = "" if prompts[0][-1].isspace() else " "
    by_slot = candidate_probs(model, tokenizer, prompts, [space + x for x in labels], batch_size)
    return _average(by_slot.gather(1, torch.tensor(orders).argsort(1)), orders)


def _average(per_order: Tensor, orders: list[Order]) -> OrderAverage:
    return OrderAverage(
        per_order.mean(0), per_order, torch.tensor(orders), decompose_uncertainty(per_order)
    )


def _as_texts(name: str, values: Sequence[str]) -> list[str]:
    # A set is refused because its order, and so the result, would change between processes.
    if isinstance(values, str | set | frozenset) or not hasattr(values, "__len__"):
        raise TypeError(f"{name} must be a list of strings, got {values!r}")
    texts = list(values)
    if not texts:
        raise ValueError(f"{name} must hold at least one string, got {values!r}")
    _check_strings(**{f"{name}[{i}]": text for i, text in enumerate(texts)})
    return texts


def _as_answers(name: str, values: Sequence[str]) -> list[str]:
    texts = _as_texts(name, values)
    if "" in texts or len(set(texts)) < len(texts):
        raise ValueError(f"{name} must be distinct, non-empty strings, got {texts!r}")
    return texts


def _check_strings(**arguments: str) -> None:
    for name, value in arguments.items():
        if not isinstance(value, str):
            raise TypeError(f"{name} must be a string, got {value!r}")


def _check_settings(k: int, seed: int, batch_size: int) -> None:
    for name, value, least in (("k", k, 1), ("seed", seed, 0), ("batch_size", batch_size, 1)):
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        if value < least:
            raise ValueError(f"{name} must be at least {least}, got {value}")
        limits.check(name, value)
