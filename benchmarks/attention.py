"""Attention as models write it out, and the two fused calls that a user could write in its place."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

Form = Literal["math", "padded math", "bias", "padded bias", "split bias", "cap", "sinks"]
Shape = tuple[int, ...]  # It holds the numbers of samples, heads, queries and features.

_CAP, _PENALTY = 50.0, -1e4


@dataclass(frozen=True)
class Attention:
    form: Form
    group: int = 1  # This many heads share their keys and values.
    keys: int | None = None  # By default there are as many keys as queries.
    is_causal: bool = False

    def inputs(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
        """Returns the queries, keys and values, laid out as a projection leaves them, and any other inputs."""
        batch, heads, queries, features = shape
        keys = self.keys or queries

        def random(*size: int) -> Tensor:
            return torch.randn(size, dtype=dtype, device=device)

        sizes = [(queries, heads), *[(keys, heads // self.group)] * 2]
        inputs = [random(batch, *size, features).transpose(1, 2) for size in sizes]
        if self.form in ("bias", "padded bias"):
            inputs.append(random(1, heads, queries, keys))
        if self.form.startswith("padded"):
            lengths = torch.randint(keys // 2, keys + 1, (batch, 1, 1, 1), device=device)
            inputs.append(torch.arange(keys, device=device) < lengths)
        if self.form == "split bias":  # The keys are the pixels of a square, with one bias by row and one by column.
            inputs += [random(batch, heads, queries, math.isqrt(keys)) for _ in range(2)]
        return (*inputs, random(heads)) if self.form == "sinks" else tuple(inputs)

    def written_out(self, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Tensor:
        if self.form.endswith("math"):
            with sdpa_kernel(SDPBackend.MATH):
                mask = others[0] if others else None
                return F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.is_causal, enable_gqa=True)
        k, v = (each.unsqueeze(2).expand(-1, -1, self.group, -1, -1).flatten(1, 2) for each in (k, v))
        scores = self._changed(q @ k.mT * q.shape[-1] ** -0.5, *others)
        if self.is_causal:
            query, key = (torch.arange(-length, 0, device=q.device) for length in scores.shape[-2:])
            scores = scores.masked_fill(key > query[:, None], torch.finfo(scores.dtype).min)
        if self.form == "sinks":
            scores = torch.cat([scores, others[0][:, None, None].expand(*scores.shape[:-1], 1)], -1)
            return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v
        return scores.softmax(-1, dtype=torch.promote_types(v.dtype, torch.float32)).to(v.dtype) @ v

    def sdpa(self, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Tensor:
        """This is the floor, and gives another result, because it leaves out any bias, padding, cap or sink."""
        is_causal = self.is_causal and not self.keys
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=self.group > 1)

    def flex(self, shape: Shape, device: torch.device) -> Callable[..., Tensor]:
        """Returns the same attention as a call of FlexAttention. Its block mask is made once, and so is not timed."""
        length, is_masked = shape[2], self.is_causal and not self.keys
        blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, length, length, device) if is_masked else None

        def call(q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Tensor:
            def change(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
                return self._changed_at(score, b, h, i, j, others)

            options: dict[str, Any] = {"block_mask": blocks, "enable_gqa": self.group > 1}
            if self.form != "sinks":
                return flex_attention(q, k, v, change, **options)
            output, log_total = flex_attention(q, k, v, return_lse=True, **options)
            return (output * (log_total - others[0][:, None]).sigmoid().unsqueeze(-1)).to(q.dtype)

        return call

    def _changed(self, scores: Tensor, *others: Tensor) -> Tensor:
        match self.form:
            case "bias":
                return scores + others[0]
            case "padded bias":
                return scores + others[0] + (1 - others[1].to(scores.dtype)) * _PENALTY
            case "split bias":
                by_row, by_column = others
                square = scores.unflatten(-1, (by_row.shape[-1], -1))
                return (square + by_row.unsqueeze(-1) + by_column.unsqueeze(-2)).flatten(-2)
            case "cap":
                return (scores / _CAP).tanh() * _CAP
        return scores

    def _changed_at(
        self, score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor, others: tuple[Tensor, ...]
    ) -> Tensor:
        """Does what ``_changed`` does, to the one score of sample ``b``, head ``h``, query ``i`` and key ``j``."""
        match self.form:
            case "padded math":
                return torch.where(others[0][b, 0, 0, j], score, -math.inf)
            case "bias":
                return score + others[0][0, h, i, j]
            case "padded bias":
                return score + others[0][0, h, i, j] + torch.where(others[1][b, 0, 0, j], 0.0, _PENALTY)
            case "split bias":
                side = others[0].shape[-1]
                return score + others[0][b, h, i, j // side] + others[1][b, h, i, j % side]
        return self._changed(score)


def with_backward(fn: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, ...]]:
    """Returns a function that also gives the gradients. Its last argument is the gradient of the output."""

    def step(*args: Tensor) -> tuple[Tensor, ...]:
        inputs = [each.requires_grad_(each.is_floating_point()) for each in args[:-1]]
        output, leaves = fn(*inputs), [each for each in inputs if each.requires_grad]
        gradients = torch.autograd.grad(output, leaves, args[-1], allow_unused=True)
        return output.detach(), *(each for each in gradients if each is not None)

    return step
