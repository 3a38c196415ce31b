"""Swaps the layers of an existing encoder, and gets uncertainty out of the stack.

python examples/swap_layer.py
"""

import torch
from torch import nn

from bayesian_transformer import BayesianEncoderLayer, record_uncertainty


def main() -> tuple[float, torch.Tensor]:
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    encoder = nn.TransformerEncoder(layer, num_layers=2).eval()
    x = torch.randn(4, 48, 64)
    before = encoder(x)

    layers = list(map(BayesianEncoderLayer.from_torch, encoder.layers))
    encoder.layers = nn.ModuleList(layers)
    change = (encoder(x) - before).abs().max().item()
    print(f"largest change from the swap: {change:.1e}")

    # The passes start equal. They come apart as the position bias learns.
    optimizer = torch.optim.AdamW(encoder.train().parameters())
    for _ in range(40):
        batch = torch.randn(8, 48, 64)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(encoder(batch), batch.roll(1, 1))
        # These keep the k learned orders from collapsing into one.
        auxiliary = sum(x for layer in layers for x in layer.get_auxiliary_losses().values())
        (loss + 0.05 * auxiliary).backward()
        optimizer.step()

    with torch.no_grad(), record_uncertainty(encoder.eval()) as records:
        encoder(x)
    spread = records[-1]["spread"]
    print("spread of the last layer's passes, for each sample:", spread)
    print("and their scores:", records[-1]["uncertainty"]["total"])
    return change, spread


if __name__ == "__main__":
    main()
