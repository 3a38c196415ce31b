import math

import pytest
import torch

from bayesian_transformer.statistics_encoder_v2 import StatisticsEncoderV2


def test_pools_the_moments_over_passes():
    x = torch.randn(3, 5, 7, 16)
    out = StatisticsEncoderV2(16).eval()(x, return_detailed=True)
    torch.testing.assert_close(out["mean"], x.mean((1, 2)))
    torch.testing.assert_close(out["std"], x.var(1, correction=0).mean(1).sqrt())
    assert out["encoded_stats"].shape == (3, 16)
    assert out["uncertainty"].shape == (3,)
    assert out["uncertainty"].min() > 0
    assert len(out["uncertainty"].unique()) == 3


def test_padding_changes_nothing():
    encoder, x = StatisticsEncoderV2(16).eval(), torch.randn(2, 5, 7, 16)
    x[:, :, 4:] = math.nan
    mask = (torch.arange(7) < 4).expand(2, 7)
    torch.testing.assert_close(encoder(x, mask=mask), encoder(x[:, :, :4]))


def test_every_parameter_has_a_finite_gradient_at_zero_variance():
    encoder, x = StatisticsEncoderV2(16), torch.randn(2, 1, 7, 16, requires_grad=True)
    encoder(x)["uncertainty"].sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in (x, *encoder.parameters()))


def test_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"x_permuted has shape \(2, 7, 16\)"):
        StatisticsEncoderV2(16)(torch.randn(2, 7, 16))


def test_features_count_through_their_peaks_over_real_tokens():
    encoder, x = StatisticsEncoderV2(16, d_features=8).eval(), torch.randn(2, 5, 7, 16)
    features, mask = torch.randn(2, 7, 8), (torch.arange(7) < 4).expand(2, 7)
    peaks = features[:, :4].amax(1, keepdim=True).expand(2, 4, 8)
    features[:, 4:] = math.nan
    out = encoder(x, mask=mask, features=features)
    torch.testing.assert_close(out, encoder(x[:, :, :4], features=peaks))
    assert not torch.allclose(out["uncertainty"], encoder(x, mask=mask)["uncertainty"])
    with pytest.raises(ValueError, match=r"features has shape \(2, 4, 8\)"):
        encoder(x, features=peaks)
