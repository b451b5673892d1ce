"""How far the results of a call are from eager's."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inductor_ext._reports.subject import Results


class Outcome(NamedTuple):
    """Copies, since an output may be a view of state that is restored, or of a CUDA graph's memory."""

    outputs: list[Any]
    argument_gradients: list[Any]
    parameter_gradients: list[Any]
    written: list[Any]

    @classmethod
    def of(cls, results: Results, written: Sequence[Tensor]) -> "Outcome":
        groups = results.outputs, results.argument_gradients, results.parameter_gradients, written
        return cls(
            *(
                [each.detach().to("cpu", copy=True) if isinstance(each, Tensor) else each for each in group]
                for group in groups
            )
        )


class Verdict(NamedTuple):
    error: float | None  # the largest; None if the results cannot be compared
    mismatch: str | None


class _Incomparable(Exception):
    pass


def coarsest_step(float_types: Collection[torch.dtype], devices: Collection[torch.device]) -> float:
    """The machine epsilon of the least precise arithmetic that the call may have used."""
    steps = [torch.finfo(dtype).eps for dtype in float_types] or [0.0]
    backends = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    has_tf32 = any(device.type == "cuda" for device in devices) and any(b.fp32_precision == "tf32" for b in backends)
    return max(*steps, torch.finfo(torch.float16).eps * (has_tf32 and torch.float32 in float_types))


def judge(got: Outcome, want: Outcome, step: float, tolerance: float | None) -> Verdict:
    worst, mismatch = 0.0, None
    if len(got.outputs) != len(want.outputs):
        return Verdict(None, f"there are {len(got.outputs)} outputs, and eager has {len(want.outputs)}")
    for name, pairs, default in _groups(got, want, step):
        try:
            error, is_exact = _error(pairs)
        except _Incomparable as difference:
            return Verdict(None, f"{name}: {difference}")
        limit = tolerance if tolerance is not None else 0 if is_exact else default
        if error > limit and not mismatch:
            mismatch = f"{name}: an error of {error:.1e} exceeds the tolerance of {limit:.1e}"
        worst = max(worst, error)
    return Verdict(worst, mismatch)


def _groups(got: Outcome, want: Outcome, step: float) -> Iterator[tuple[str, list[tuple[Any, Any]], float]]:
    """The gradients of parameters are one vector: some are zero but for rounding, and have no scale of their own."""
    for number, pair in enumerate(zip(got.outputs, want.outputs)):
        yield f"output {number}", [pair], step ** (1 / 2)
    for number, pair in enumerate(zip(got.argument_gradients, want.argument_gradients)):
        yield f"argument gradient {number}", [pair], step ** (1 / 3)
    yield "parameter gradients", list(zip(got.parameter_gradients, want.parameter_gradients)), step ** (1 / 3)
    for number, pair in enumerate(zip(got.written, want.written)):
        yield f"changed tensor {number}", [pair], step ** (1 / 3)


def _error(pairs: Sequence[tuple[Any, Any]]) -> tuple[float, bool]:
    """The norm of the difference over that of eager's values; for integers, the share that differs."""
    differences, norms = [], []
    for got, want in pairs:
        got, want = (torch.tensor(each) if isinstance(each, (bool, int, float)) else each for each in (got, want))
        if not isinstance(want, Tensor):
            continue
        if not isinstance(got, Tensor) or (got.shape, got.dtype) != (want.shape, want.dtype):
            raise _Incomparable(f"it is {_described(got)}, and eager's is {_described(want)}")
        got, want = got.to_dense(), want.to_dense()
        if not want.is_floating_point() and not want.is_complex():
            return (got != want).sum().item() / max(want.numel(), 1), True
        got, want = (torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in (got, want))
        got, want = got.double(), want.double()
        special = ~(got.isfinite() & want.isfinite())
        if not torch.allclose(got[special], want[special], equal_nan=True):
            raise _Incomparable("its NaNs or infinities are not eager's")
        differences.append((got - want).masked_fill(special, 0).norm())
        norms.append(want.masked_fill(special, 0).norm())
    difference, norm = (torch.tensor(each, dtype=torch.float64).norm().item() for each in (differences, norms))
    return difference / (norm or 1), False


def _described(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
