"""Judges whether everything that a call returned or changed matches eager."""

from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inductor_ext._measure.accuracy import Difference, differences_in_parts, ratio_of_norms
from inductor_ext._reports.contents import Existing, Form, Unchecked
from inductor_ext._reports.state import State
from inductor_ext._reports.subject import Results

_MOST_NAMES = 3  # A message lists at most this many values.
_CHUNK_ELEMENTS = 1 << 18  # Tensors are compared on the CPU, in parts of this size.
_NUMBER_TYPES = {float: torch.float64, complex: torch.complex128}


class Outcome(NamedTuple):
    """Copies of a call's results. An output itself may be a view of restored state, or of a CUDA graph's memory."""

    outputs: Mapping[str, Any]  # The keys are the paths that ``contents`` gives.
    argument_gradients: Sequence[Tensor | None] = ()
    parameter_gradients: Sequence[Tensor | None] = ()
    changed: Mapping[str, Any] = {}  # This is what the call left in its arguments and other state, by path.

    @classmethod
    def of(cls, results: Results, state: State) -> "Outcome":
        """Takes the copies. It has to be called before the state is restored."""
        # A tensor that existed before needs no copy here. If the call wrote to it, it is also among the written ones.
        changed = {path: _copy(each, unless=state.existing) for path, each in state.contents().items()}
        changed |= {f"changed tensor {number}": _copy(each) for number, each in enumerate(state.written)}
        return cls(
            {path: _copy(each) for path, each in results.outputs.items()},
            list(map(_copy, results.argument_gradients)),
            list(map(_copy, results.parameter_gradients)),
            changed,
        )


def _copy(value: Any, unless: Container[int] = ()) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) and id(value) not in unless else value


class Verdict(NamedTuple):
    error: float | None  # This is the largest error, or None if the results cannot be compared.
    mismatch: str | None


class _Incomparable(Exception):
    pass


def coarsest_step(float_types: Collection[torch.dtype], devices: Collection[torch.device]) -> float:
    """Returns the machine epsilon of the least precise arithmetic that the call may have used."""
    steps = [torch.finfo(dtype).eps for dtype in float_types] or [0.0]
    backends = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    has_tf32 = any(device.type == "cuda" for device in devices) and any(b.fp32_precision == "tf32" for b in backends)
    return max(*steps, torch.finfo(torch.float16).eps * (has_tf32 and torch.float32 in float_types))


def judge(got: Outcome, want: Outcome, step: float, tolerance: float | None) -> Verdict:
    """Compares two outcomes. A value that cannot be checked is a mismatch, but a wrong value is reported first."""
    worst, mismatch = 0.0, None
    if difference := _in_structure(got.outputs, want.outputs) or _in_structure(got.changed, want.changed):
        return Verdict(None, difference)
    for name, pairs, default in _groups(got, want, step):
        try:
            error, is_exact = _error(pairs)
        except _Incomparable as difference:
            return Verdict(None, f"{name}: {difference}")
        limit = tolerance if tolerance is not None else 0 if is_exact else default
        if error > limit and not mismatch:
            mismatch = f"{name}: an error of {error:.1e} exceeds the tolerance of {limit:.1e}"
        worst = max(worst, error)
    everything = {**want.outputs, **want.changed}
    unchecked = [f"{path} is {each.description}" for path, each in everything.items() if isinstance(each, Unchecked)]
    return Verdict(worst, mismatch or (f"could not be checked: {_listed(unchecked)}" if unchecked else None))


def _in_structure(got: Mapping[str, Any], want: Mapping[str, Any]) -> str | None:
    """Describes the first difference other than in the values of tensors and of floating-point numbers."""
    for path in (path for path in want if path in got):
        ours, eagers = got[path], want[path]
        if isinstance(ours, Tensor) and isinstance(eagers, Tensor):
            continue
        if type(ours) is not type(eagers) or (type(ours) not in (*_NUMBER_TYPES, Unchecked) and ours != eagers):
            return f"{path}: it is {_described(ours)}, and eager's is {_described(eagers)}"
    if missing := [path for path in want if path not in got]:
        return f"only eager has {_listed(missing)}"
    if extra := [path for path in got if path not in want]:
        return f"eager does not have {_listed(extra)}"
    return None


def _listed(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMES
    return "; ".join(names[:_MOST_NAMES]) + (f"; and {rest} more" if rest > 0 else "")


def _groups(got: Outcome, want: Outcome, step: float) -> Iterator[tuple[str, list[tuple[Any, Any]], float]]:
    """Yields the groups of tensors that get one error each, with their names and their default tolerances.

    All gradients of parameters form one group, because some are zero but for rounding, and have no scale of their own.
    """
    for path, pair in _numbers(got.outputs, want.outputs):
        yield path, [pair], step ** (1 / 2)
    for number, gradients in enumerate(zip(got.argument_gradients, want.argument_gradients)):
        yield f"argument gradient {number}", [gradients], step ** (1 / 3)
    yield "parameter gradients", list(zip(got.parameter_gradients, want.parameter_gradients)), step ** (1 / 3)
    for path, pair in _numbers(got.changed, want.changed):
        yield path, [pair], step ** (1 / 3)


def _numbers(got: Mapping[str, Any], want: Mapping[str, Any]) -> Iterator[tuple[str, tuple[Tensor, Tensor]]]:
    for path, value in want.items():
        if dtype := _NUMBER_TYPES.get(type(value)):
            yield path, (torch.tensor(got[path], dtype=dtype), torch.tensor(value, dtype=dtype))
        elif isinstance(value, Tensor) and got[path] is not value:
            yield path, (got[path].detach().cpu(), value.detach().cpu())


def _error(pairs: Sequence[tuple[Any, Any]]) -> tuple[float, bool]:
    """Returns the relative error, or for integers the share that differs, and whether the values must be exact."""
    norms = []
    for got, want in pairs:
        if want is None:  # Eager has no gradient here, and a compiled backward may spell that as zeros.
            if got is None:
                continue
            want = torch.zeros_like(got)
        if not isinstance(got, Tensor) or (got.shape, got.dtype) != (want.shape, want.dtype):
            raise _Incomparable(f"it is {_described(got)}, and eager's is {_described(want)}")
        if not (got.is_floating_point() or got.is_complex()):
            return Difference(got, want).unequal_share, True
        for difference in differences_in_parts(got, want, _CHUNK_ELEMENTS):
            if not difference.has_same_specials:
                raise _Incomparable("its NaNs or infinities are not eager's")
            norms.append(difference.norms)
    return ratio_of_norms(norms), False


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, Existing):
        return f"the object at {value.identity:#x}"
    return value.description if isinstance(value, (Form, Unchecked)) else f"{value!r:.80}"
