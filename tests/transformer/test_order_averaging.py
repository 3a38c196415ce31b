import copy
import itertools

import pytest
import torch

from bayesian_transformer.order_averaging import average_over_option_orders, average_over_orders
from tests import hub

transformers = pytest.importorskip("transformers")

MODEL = "distilbert/distilgpt2"
TASK = {
    "items": ["superb: good", "dreadful: bad", "so-so: bad"],
    "query": "lovely:",
    "candidates": [" good", " bad", " not at all good"],
}
QUIZ = {"question": "Capital of France?", "options": ["Rome", "Paris", "New York"]}
TINY = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.5,  # Large enough for order to matter.
}


@pytest.fixture(scope="module")
def tokenizer():
    return hub.from_pretrained(transformers.AutoTokenizer, MODEL)


@pytest.fixture(scope="module")
def model():
    return hub.from_pretrained(transformers.AutoModelForCausalLM, MODEL)


@pytest.fixture(scope="module")
def exact(model):
    return copy.deepcopy(model).double()


@pytest.fixture
def tiny():
    return tiny_model("gpt2", n_positions=64)


def tiny_model(kind, **settings):
    config = transformers.AutoConfig.for_model(kind, vocab_size=50257, **TINY, **settings)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@torch.no_grad()
def alone(model, tokenizer, prompt, candidates, start=(), given=1):
    """The definition: each whole text on its own, with no batch and no cache."""
    scores = []
    for candidate in candidates:
        tokens = torch.tensor([*start, *tokenizer(prompt + candidate).input_ids])
        log_probs = model(tokens[None], use_cache=False).logits[0, :-1].double().log_softmax(-1)
        scores.append(log_probs.gather(1, tokens[1:, None])[given - 1 :].sum())
    return torch.stack(scores).softmax(0)


def prompts_of(result, task):
    lines = [[task["items"][i] for i in order] + [task["query"]] for order in result.orders]
    return [task.get("prefix", "") + task.get("separator", "\n").join(line) for line in lines]


def assert_scored_as_alone(result, model, tokenizer, task, start=()):
    prompts = prompts_of(result, task)
    expected = torch.stack([alone(model, tokenizer, p, task["candidates"], start) for p in prompts])
    torch.testing.assert_close(result.per_order.double(), expected, rtol=0, atol=1e-4)
    # In logs too, or an improbable candidate's score could be anything.
    torch.testing.assert_close(result.per_order.double().log(), expected.log(), rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {},
        {"prefix": "Rate these: "},
        {"prefix": "Rate these.\n\n"},
        {"query": "lovely: ", "candidates": ["good", "bad"]},
        {"candidates": [" very good", " very bad", " very"]},
        {"query": "lovely: un", "candidates": ["usual", " bad"], "k": 1},
    ],
    ids=["plain", "space", "blank-line", "query-space", "common-start", "merged-answer"],
)
def test_scores_equal_those_of_each_whole_prompt(model, exact, tokenizer, change):
    task = {**TASK, "k": 2, **change}
    assert_scored_as_alone(average_over_orders(model, tokenizer, **task), exact, tokenizer, task)


@pytest.mark.slow
def test_prompts_of_unequal_length(model, exact, tokenizer):
    task = {"items": ["Kubernetes", "dreadful", "a"], "query": "is", "separator": " "}
    task["candidates"] = [" good", " not bad"]
    result = average_over_orders(model, tokenizer, **task)
    assert len({len(ids) for ids in tokenizer(prompts_of(result, task)).input_ids}) > 1
    assert_scored_as_alone(result, exact, tokenizer, task)


def test_a_candidate_whose_tokens_depend_on_the_order(tiny, tokenizer):
    task = {"items": ["go", "un", "."], "query": "", "separator": "", "candidates": ["od", "ion"]}
    assert_scored_as_alone(average_over_orders(tiny, tokenizer, **task), tiny, tokenizer, task)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"intermediate_size": 32, "num_key_value_heads": 1}),
        ("mistral", {"intermediate_size": 32, "num_key_value_heads": 1, "sliding_window": 4}),
        ("bloom", {}),
    ],
    ids=["rotary", "sliding-window", "alibi"],
)
def test_other_position_schemes(tokenizer, kind, settings):
    model, task = tiny_model(kind, **settings), {**TASK, "prefix": "Rate each of these: "}
    assert_scored_as_alone(average_over_orders(model, tokenizer, **task), model, tokenizer, task)


@pytest.mark.parametrize("prefix", ["", "Rate each of these: "])
def test_longrope_wherever_its_frequencies_switch(tokenizer, prefix):
    task = {**TASK, "prefix": prefix, "k": 2}
    length = len(tokenizer(prefix + "\n".join([*TASK["items"], TASK["query"]])).input_ids)
    for switch in (2, 8, length, length + 2, length + 8):
        factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
        model = tiny_model(
            "phi3",
            intermediate_size=32,
            original_max_position_embeddings=switch,
            rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, **factors},
        )
        result = average_over_orders(model, tokenizer, **task)
        # Candidates on two sides of the switch disagree on the prompt's own probability.
        expected = [
            alone(model, tokenizer, p, task["candidates"], given=len(tokenizer(p).input_ids))
            for p in prompts_of(result, task)
        ]
        got = result.per_order.double().log()
        torch.testing.assert_close(got, torch.stack(expected).log(), rtol=0, atol=1e-3)


def test_dynamic_scaling_is_exact_within_the_context_and_refused_beyond(tokenizer):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    model = tiny_model(
        "llama", intermediate_size=32, max_position_embeddings=32, rope_parameters=rope
    )
    assert_scored_as_alone(average_over_orders(model, tokenizer, **TASK), model, tokenizer, TASK)
    with pytest.raises(ValueError, match="context holds 32"):
        average_over_orders(model, tokenizer, **TASK, prefix="and " * 20)


def test_a_start_token_is_kept_and_an_end_token_dropped(tiny, tokenizer):
    from tokenizers.processors import TemplateProcessing

    wrapping = copy.deepcopy(tokenizer)
    wrapping.backend_tokenizer.post_processor = TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 7), ("</s>", 8)]
    )
    assert wrapping("a").input_ids[::2] == [7, 8]
    result = average_over_orders(tiny, wrapping, **TASK)
    assert_scored_as_alone(result, tiny, tokenizer, TASK, start=[7])


def test_the_result_is_the_mean_and_its_decomposition(model, tokenizer):
    result = average_over_orders(model, tokenizer, **TASK)
    assert result.orders.tolist() == [list(p) for p in itertools.permutations(range(3))]
    torch.testing.assert_close(result.probs, result.per_order.mean(0))
    total = torch.special.entr(result.probs).sum()
    aleatoric = torch.special.entr(result.per_order).sum(1).mean()
    expected = {"total": total, "aleatoric": aleatoric, "epistemic": total - aleatoric}
    torch.testing.assert_close(result.uncertainty, expected)
    assert result.uncertainty["epistemic"] > 1e-4


def test_one_item_and_one_candidate(tiny, tokenizer):
    result = average_over_orders(tiny, tokenizer, items=["a"], query="b", candidates=[" c d"])
    assert result.per_order.tolist() == [[1.0]]
    assert result.uncertainty["total"] == 0


@pytest.mark.parametrize(
    ("function", "task"), [(average_over_orders, TASK), (average_over_option_orders, QUIZ)]
)
def test_seed_and_design_choose_the_orders(tiny, tokenizer, function, task):
    draws = [function(tiny, tokenizer, **task, k=3, seed=s, balanced=True).orders for s in range(4)]
    assert all(orders.sort(0).values.T.tolist() == [[0, 1, 2]] * 3 for orders in draws)
    assert any(not torch.equal(orders, draws[0]) for orders in draws)


def test_the_prefix_runs_once_and_orders_run_in_batches(tiny, tokenizer):
    shapes = []
    tiny.get_input_embeddings().register_forward_pre_hook(lambda _, x: shapes.append(x[0].shape))
    task = {"items": ["a", "b", "c"], "query": "d", "candidates": [" e", " f"]}
    average_over_orders(tiny, tokenizer, **task, prefix="One two three\n", batch_size=4)
    assert shapes == [(1, 4), (4, 7), (2, 7)]


def test_a_training_model_runs_without_dropout_and_is_left_as_it_was(tiny, tokenizer):
    expected = average_over_orders(tiny, tokenizer, **TASK)
    tiny.train().lm_head.eval()
    result = average_over_orders(tiny, tokenizer, **TASK)
    assert torch.equal(result.per_order, expected.per_order)
    assert tiny.training and not tiny.lm_head.training and not result.probs.requires_grad


@pytest.mark.parametrize(
    ("settings", "form", "answers"),
    [
        ({}, "Capital of France?\nA. {}\nB. {}\nC. {}\nAnswer:", [" A", " B", " C"]),
        (
            {"labels": ["1", "2", "3"], "prefix": "Q: ", "separator": " ", "query": "So\n"},
            "Q: Capital of France? 1. {} 2. {} 3. {} So\n",
            ["1", "2", "3"],
        ),
    ],
)
def test_options_are_mapped_back_from_their_labels(tiny, tokenizer, settings, form, answers):
    result = average_over_option_orders(tiny, tokenizer, **QUIZ, **settings)
    assert len(result.orders) == 6
    for order, probs in zip(result.orders, result.per_order, strict=True):
        by_label = alone(
            tiny, tokenizer, form.format(*(QUIZ["options"][i] for i in order)), answers
        )
        torch.testing.assert_close(probs[order].double(), by_label, rtol=0, atol=1e-4)


def test_the_context_can_be_filled_but_not_exceeded(tiny, tokenizer):
    task = {"items": [" a" * 61], "query": "b", "candidates": [" c", " d"]}
    assert_scored_as_alone(average_over_orders(tiny, tokenizer, **task), tiny, tokenizer, task)
    with pytest.raises(ValueError, match=r"65 tokens.*holds 64"):
        average_over_orders(tiny, tokenizer, **{**task, "candidates": [" c", " d e"]})


def test_a_long_prompt_is_refused_rather_than_cut(model, tokenizer):
    with pytest.raises(ValueError, match=r"2004 tokens.*holds 1024"):
        average_over_orders(model, tokenizer, items=[" a" * 1000] * 2, query="b", candidates=[" c"])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"items": []}, ValueError, "items must hold at least one"),
        ({"items": "text"}, TypeError, "items must be a list.*'text'"),
        ({"items": {"a"}}, TypeError, "items must be a list"),
        ({"items": ["a", 3]}, TypeError, r"items\[1\].*got 3"),
        ({"candidates": []}, ValueError, "candidates must hold at least one"),
        ({"candidates": [" a", ""]}, ValueError, "candidates.*non-empty"),
        ({"candidates": [" a", " a"]}, ValueError, "candidates.*distinct"),
        ({"query": None}, TypeError, "query.*None"),
        ({"k": 0}, ValueError, "k must.*got 0"),
        ({"k": 2.0}, TypeError, "k must.*got 2.0"),
        ({"seed": None}, TypeError, "seed.*None"),
        ({"batch_size": 0}, ValueError, "batch_size.*got 0"),
        ({"items": [""], "query": "", "separator": ""}, ValueError, "prompt must have a token"),
    ],
)
def test_refuses_bad_arguments(model, tokenizer, change, error, message):
    with pytest.raises(error, match=message):
        average_over_orders(model, tokenizer, **{**TASK, **change})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"options": []}, "options must hold at least one"),
        ({"labels": ["A", "B"]}, "labels.*3 options"),
        ({"options": ["x"] * 27}, "labels.*27 options"),
    ],
)
def test_refuses_bad_options(model, tokenizer, change, message):
    with pytest.raises(ValueError, match=message):
        average_over_option_orders(model, tokenizer, **{**QUIZ, **change})


def test_refuses_other_kinds_of_model(model, tokenizer):
    t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(**TINY, d_ff=8))
    bert = tiny_model("bert", intermediate_size=8)  # It generates, but attends both ways.
    for wrong in (MODEL, model.transformer, t5, bert, tiny_model("mamba")):
        with pytest.raises(TypeError, match=f"causal language model.*{type(wrong).__name__}"):
            average_over_orders(wrong, tokenizer, **TASK)
