"""Each op and the layer against its nearest plain equivalent, at the sizes of real models."""

import dataclasses
import functools
from collections.abc import Iterator

import torch

from bayes_kernels._tools.bench import assignment, attention, sinkhorn
from bayes_kernels._tools.bench.case import Case, Settings
from bayesian_transformer._tools.layer_suite import inference_case, training_case

_LOOP = "log domain, log_softmax"
_attention = functools.partial(attention.case, every_baseline=False)


def cases(settings: Settings) -> Iterator[Case]:
    wide = dataclasses.replace(settings, heads=12, head_size=64)  # as in BERT and ViT
    yield from _main_lengths(settings)
    yield from _other_sizes(settings, wide)
    yield from _layers(settings, wide)
    for shape in settings.shapes(*sinkhorn.SHAPES):
        job = sinkhorn.Job(*shape, noisy=True, backward=False)
        yield sinkhorn.case(settings, job, {_LOOP: sinkhorn.BASELINES[_LOOP]})
    for shape in settings.shapes((40, 64)):
        yield assignment.case(settings, *shape)


def _main_lengths(s: Settings) -> Iterator[Case]:
    for kind in (attention.FORWARD, attention.TRAIN, attention.TRAIN_VARIANCE):
        long = [(2, 2048)] if kind == attention.FORWARD else []
        for batch, n in s.token_shapes((32, 128), (8, 512), *long):
            for local in (True, False):
                yield _attention(s, kind, batch, n, local)


def _other_sizes(s: Settings, wide: Settings) -> Iterator[Case]:
    variants = {
        "d=64": (dataclasses.replace(s, head_size=64), [(8, 512)]),
        "d=128": (dataclasses.replace(s, head_size=128), [(8, 512)]),
        "H=12 d=64": (wide, [(21, 197)]),  # a ViT's patches
        "": (s, [(53, 77), (7, 577)]),  # more lengths that fill no tile: CLIP's texts and patches
        "bf16, H=12 d=64": (dataclasses.replace(wide, dtype=torch.bfloat16), [(8, 512)]),
    }
    for variant, (changed, shapes) in variants.items():
        for batch, n in s.token_shapes(*shapes):
            yield _attention(changed, attention.FORWARD, batch, n, local=True, variant=variant)


def _layers(s: Settings, wide: Settings) -> Iterator[Case]:
    ((batch, n),), variant = s.token_shapes((8, 256)), f"d_model={wide.heads * wide.head_size}"
    for shape in s.token_shapes((128, 32), (32, 128), (1, 32)):
        yield inference_case(s, *shape)
    yield inference_case(wide, batch, n, variant)
    for shape in s.token_shapes((128, 32), (32, 128)):
        yield training_case(s, *shape, dropout=0.0)
    yield training_case(wide, batch, n, 0.1, variant)
