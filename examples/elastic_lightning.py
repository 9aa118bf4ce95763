"""One peer of an elastic run under Lightning. Start any number, at any time.

FERRULE_MASTER=localhost python examples/elastic_lightning.py
"""

import lightning
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from ferrule.torch import ElasticSampler, GradientAveraging
from ferrule.torch.lightning import ElasticCallback

STEPS = 60


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        self.elastic = GradientAveraging(self, torch.optim.AdamW(self.parameters()))
        scheduler = torch.optim.lr_scheduler.OneCycleLR(self.elastic, 0.02, total_steps=STEPS)
        return {
            "optimizer": self.elastic,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def train_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        points = torch.randn(4096, 8, generator=torch.Generator().manual_seed(0))
        dataset = TensorDataset(points, points.sum(1, keepdim=True).tanh())
        return DataLoader(dataset, batch_size=32, sampler=ElasticSampler(dataset, self.elastic))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.mse_loss(self.layers(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss


model = Regression()
trainer = lightning.Trainer(
    devices=1,
    max_steps=STEPS,
    callbacks=[ElasticCallback()],
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(model)
