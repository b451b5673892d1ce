"""The softmaxes and the losses that the benchmark times."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_IGNORED_SHARE = 0.05


@dataclass(frozen=True)
class Softmax:
    kind: str  # It is the name of an ATen op: ``softmax``, ``log_softmax`` or ``_safe_softmax``.
    dim: int = -1

    def __call__(self, scores: Tensor) -> Tensor:
        return getattr(torch.ops.aten, self.kind)(scores, self.dim)

    def __str__(self) -> str:
        return f"dim {self.dim}"

    def other_inputs(self, scores: Tensor) -> tuple[Tensor, ...]:
        return ()

    def output_gradient(self, scores: Tensor) -> Tensor:
        return torch.randn_like(scores)


@dataclass(frozen=True)
class CrossEntropy:
    """The mean loss in float32, as the models of transformers compute it. The classes are dimension 1."""

    cap: float | None = None
    smoothing: float = 0.0
    enlargement: int = 1  # The logits are first resized by this factor, as in a segmentation model.
    has_probabilities: bool = False  # If it is true, the target holds a probability for each class.

    def __call__(self, logits: Tensor, target: Tensor) -> Tensor:
        if self.enlargement > 1:
            logits = F.interpolate(logits, target.shape[1:], mode="bilinear")
        if self.cap:
            logits = torch.tanh(logits / self.cap) * self.cap
        wide = torch.promote_types(logits.dtype, torch.float32)
        target = target.detach().to(wide) if self.has_probabilities else target
        return F.cross_entropy(logits.to(wide), target, label_smoothing=self.smoothing)

    def __str__(self) -> str:
        options = {"capped": self.cap, "smoothed": self.smoothing, "resized": self.enlargement > 1}
        return " ".join(name for name, is_set in options.items() if is_set)

    def other_inputs(self, logits: Tensor) -> tuple[Tensor, ...]:
        if self.has_probabilities:
            return (torch.randn_like(logits).softmax(1),)
        shape = [len(logits), *(size * self.enlargement for size in logits.shape[2:])]
        labels = torch.randint(logits.shape[1], shape, device=logits.device)
        return (labels.masked_fill(torch.rand(shape, device=logits.device) < _IGNORED_SHARE, -100),)

    def output_gradient(self, logits: Tensor) -> Tensor:
        return torch.rand((), dtype=torch.promote_types(logits.dtype, torch.float32), device=logits.device) + 0.5
