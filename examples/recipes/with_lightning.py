"""Trains with Lightning, and prints the loss of each step. Its one optional argument is the number of ranks."""

import sys

import lightning
import torch
from language import ON_GPU, make_batches, make_model
from torch import Tensor


class LanguageModel(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = make_model()

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(**batch).loss

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self(batch)

    def on_train_batch_end(self, outputs: dict[str, Tensor], *batch_and_index: object) -> None:
        losses.append(outputs["loss"].item())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 5e-5)


losses: list[float] = []
trainer = lightning.Trainer(
    devices=int(sys.argv[1]) if sys.argv[1:] else 1,
    precision="bf16-mixed" if ON_GPU else "32-true",
    max_epochs=1,
    barebones=True,
)
trainer.fit(torch.compile(LanguageModel()), make_batches())
trainer.print("losses", losses)
