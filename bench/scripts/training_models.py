"""The models and the text of training.py. Both predict the bytes of Python's standard library."""

import functools
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn


class Perceptron(nn.Sequential):
    """100,000 parameters. It sees the 12 bytes before the one that it predicts."""

    context, batch = 12, 64

    def __init__(self) -> None:
        hidden = nn.Linear(16 * self.context, 208)
        super().__init__(
            nn.Embedding(256, 16), nn.Flatten(), hidden, nn.GELU(), nn.Linear(208, 256)
        )

    def loss(self, windows: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self(windows[:, :-1]), windows[:, -1])


class Transformer(nn.Module):
    """A causal one, with 190,000 parameters unless it is made wider."""

    context, batch = 64, 8

    def __init__(self, width: int = 64, layers: int = 3) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, width), nn.Embedding(self.context, width)
        for table in self.tokens, self.places:
            nn.init.normal_(table.weight, std=0.02)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.tokens(inputs) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(self.context, inputs.device)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        logits: Tensor = self.head(hidden)
        return logits

    def loss(self, windows: Tensor) -> Tensor:
        logits = self(windows[:, :-1])
        return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


Model = Perceptron | Transformer


def make_model(name: str, seed: int = 0) -> Model:
    torch.manual_seed(seed)
    if name == "wide":
        return Transformer(128, 4)
    return Perceptron() if name == "perceptron" else Transformer()


@functools.cache
def _stretches() -> tuple[Tensor, Tensor]:
    """Of 1,000 bytes each: those to train on, and every tenth, which is held out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray().join(map(Path.read_bytes, files)), dtype=torch.uint8)
    stretches = text.unfold(0, 1000, 1000)
    is_held_out = torch.arange(len(stretches)) % 10 == 0
    return stretches[~is_held_out], stretches[is_held_out]


def batches(model: Model, seed: int, held_out: bool = False) -> Iterator[Tensor]:
    windows = _stretches()[held_out].unfold(1, model.context + 1, 1)
    dice = torch.Generator().manual_seed(seed)
    while True:
        places = (torch.randint(each, (model.batch,), generator=dice) for each in windows.shape[:2])
        yield windows[tuple(places)].long()


@torch.no_grad()
def held_out_loss(model: Model) -> float:
    drawn = batches(model, 0, held_out=True)
    return sum(model.loss(next(drawn)).item() for _ in range(200)) / 200
