"""Score candidate answers to many prompts with a causal language model, sharing common work.

The tokens that all prompts start with run once, the rest of each prompt once, and only the tokens
in which candidates differ run per candidate. A batch holds prompts of one length: without padding
inside a sequence, every position scheme and attention window acts as it does on a lone prompt.
"""

import copy
import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from bayesian_transformer._common.modes import evaluating

Tokens = list[int]


class _Prompt(NamedTuple):
    context: Tokens  # Shared by the candidates.
    tails: list[Tokens]  # What follows for each candidate: at least one token.


@torch.no_grad()
def candidate_probs(
    model: Any, tokenizer: Any, prompts: Sequence[str], candidates: Sequence[str], batch_size: int
) -> Tensor:
    """(prompts, candidates) probabilities of each `prompt + candidate`, normalised by row."""
    _check_model(model)
    limit = _context_limit(model)
    encoded = [_encode(tokenizer, prompt, candidates, limit) for prompt in prompts]
    longest = max(len(prompt.context) + len(tail) for prompt in encoded for tail in prompt.tails)
    # Shared tokens are found after tokenising, as a token may span the end of the shared text.
    n_shared = _shared_length([prompt.context for prompt in encoded])
    first_cached = n_shared or min(len(prompt.context) for prompt in encoded)
    with evaluating(model):
        # Keys cached before a switch would keep frequencies that the whole text does not use.
        if any(first_cached <= switch < longest for switch in _rotary_switches(model)):
            whole = [_score_whole(model, p, tail) for p in encoded for tail in p.tails]
            scores = torch.stack(whole).view(len(prompts), len(candidates))
        else:
            scores = _score_cached(model, encoded, n_shared, batch_size)
    return scores.softmax(-1).float()


def _score_cached(model: Any, prompts: list[_Prompt], n_shared: int, batch_size: int) -> Tensor:
    scores = torch.empty(len(prompts), len(prompts[0].tails), dtype=torch.float64)
    cache = None
    if n_shared:
        _, cache = _forward(model, torch.tensor([prompts[0].context[:n_shared]]), None, 1)
    for rows in _equal_length_batches(prompts, batch_size):
        scores[rows] = _score_batch(model, [prompts[row] for row in rows], cache, n_shared)
    return scores


def _check_model(model: Any) -> None:
    generates = hasattr(model, "can_generate") and model.can_generate()
    if not generates or model.config.is_encoder_decoder:
        raise TypeError(
            f"model must be a Hugging Face causal language model, got {type(model).__name__}"
        )


def _context_limit(model: Any) -> int | None:
    config = model.config.get_text_config()
    return getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)


def _encode(tokenizer: Any, prompt: str, candidates: Sequence[str], limit: int | None) -> _Prompt:
    texts = [_tokenize(tokenizer, prompt + candidate) for candidate in candidates]
    longest = max(map(len, texts))
    if limit is not None and longest > limit:
        raise ValueError(
            f"the prompt and its longest candidate take {longest} tokens, but the model's context "
            f"holds {limit}: pass fewer or shorter items"
        )
    split = _shared_length(texts)
    if split < 1:
        raise ValueError(
            f"the prompt must have a token of its own before the candidates, got {prompt!r}"
        )
    return _Prompt(texts[0][:split], [text[split:] for text in texts])


def _tokenize(tokenizer: Any, text: str) -> Tokens:
    """The text's tokens, with any start token that the tokenizer adds but no end token."""
    encoding = tokenizer(text, truncation=False, return_special_tokens_mask=True, verbose=False)
    tokens, added = encoding["input_ids"], encoding["special_tokens_mask"]
    while tokens and added[len(tokens) - 1]:
        tokens.pop()
    return tokens


def _shared_length(sequences: list[Tokens]) -> int:
    """The length of the longest common start that leaves every sequence a token."""
    most = min(map(len, sequences)) - 1
    return next((i for i in range(most) if len({s[i] for s in sequences}) > 1), most)


def _rotary_switches(model: Any) -> set[int]:
    """The lengths beyond which LongRoPE changes the frequencies of every position.

    Dynamic NTK scaling does so only beyond the context limit, which `_encode` enforces.
    """
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    return {
        settings["original_max_position_embeddings"]
        for settings in by_layer_type or [rope]
        if settings.get("rope_type") == "longrope"
    }


def _score_whole(model: Any, prompt: _Prompt, tail: Tokens) -> Tensor:
    """The tail's log-probability from one pass over the text, whose last token counts as length."""
    log_probs, _ = _forward(model, torch.tensor([prompt.context + tail]), None, len(tail) + 1)
    return log_probs[0, range(len(tail)), tail].cpu().double().sum()


def _equal_length_batches(prompts: list[_Prompt], batch_size: int) -> Iterator[list[int]]:
    by_length = defaultdict(list)
    for row, prompt in enumerate(prompts):
        by_length[len(prompt.context)].append(row)
    for rows in by_length.values():
        for start in range(0, len(rows), batch_size):
            yield rows[start : start + batch_size]


def _score_batch(model: Any, prompts: list[_Prompt], cache: Any, n_shared: int) -> Tensor:
    """(prompts, candidates) log-probabilities of the tails, given the shared tokens' cache."""
    if cache is not None:
        cache = copy.deepcopy(cache)
        cache.reorder_cache(torch.zeros(len(prompts), dtype=torch.long, device=model.device))
    contexts = torch.tensor([prompt.context[n_shared:] for prompt in prompts])
    first, cache = _forward(model, contexts, cache, 1)
    by_candidate = zip(*(prompt.tails for prompt in prompts), strict=True)
    return torch.stack([_score_tails(model, tails, first, cache) for tails in by_candidate], dim=1)


def _score_tails(model: Any, tails: Sequence[Tokens], first: Tensor, cache: Any) -> Tensor:
    """Log-probability of one tail per row; `first` (rows, 1, vocabulary) predicts their starts."""
    # Padding at the end needs no attention mask: no real token looks ahead.
    padded = pad_sequence([torch.tensor(t) for t in tails], batch_first=True, padding_value=-1)
    tokens = padded.clamp_min(0)
    log_probs = first
    if tokens.shape[1] > 1:
        rest, _ = _forward(model, tokens[:, :-1], copy.deepcopy(cache), tokens.shape[1] - 1)
        log_probs = torch.cat([first, rest], dim=1)
    picked = log_probs.gather(2, tokens.to(first.device)[..., None]).squeeze(2).cpu()
    return picked.double().masked_fill(padded < 0, 0).sum(1)


def _forward(model: Any, tokens: Tensor, cache: Any, keep: int) -> tuple[Tensor, Any]:
    """Next-token log-probabilities at the last `keep` positions, and `cache` grown in place."""
    accepted = inspect.signature(model.forward).parameters
    name = "cache" if "cache" in accepted else "past_key_values"  # Renamed in transformers 5.x.
    arguments = {name: cache, "use_cache": True, "return_dict": True}
    if "logits_to_keep" in accepted:
        arguments["logits_to_keep"] = keep
    output = model(input_ids=tokens.to(model.device), **arguments)
    _check_cache(model, output.get(name))
    return output.logits[:, -keep:].float().log_softmax(-1), output[name]


def _check_cache(model: Any, cache: Any) -> None:
    # Some recurrent layers (Mamba's) silently drop their state when fed several tokens at once.
    layers = getattr(cache, "layers", None)
    if not layers or any(hasattr(layer, "conv_states") for layer in layers):
        raise TypeError(
            "model must be a causal language model with a key-value cache and no recurrent "
            f"layers, got {type(model).__name__}"
        )
