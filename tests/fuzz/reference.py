"""Decides whether results are right. They may differ from eager's in float64 only as much as rounding explains.

A random program can amplify rounding without bound, or turn it into another index, so no fixed tolerance fits.
The tolerance is measured instead: the program runs again with each op rounded in a slightly different way.
"""

import itertools
import random
import re

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tests.fuzz.program import FLOATS, Program, without_onednn

_MARGIN = 6  # A result may be off by this many times the largest deviation among the rounded runs.
_MOST_RUNS = 24
_ASSERT = re.compile(r"^ +(assert |torch\._assert_async\().*\n", re.MULTILINE)
# Operands keep this many significant bits. Dropping the rest stands for the error of a long sum in that type.
_TRUSTED_BITS = {torch.float32: 19, torch.float64: 44}


class _OtherRounding(TorchDispatchMode):
    """Computes each op in float64, and rounds the result to its own type. Equal values stay equal, so ties survive."""

    def __init__(self, seed):
        super().__init__()
        self._shift = random.Random(seed).uniform(-1, 1)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        if op.is_view or op._schema.is_mutable or not any(map(_is_float, tree_leaves(args))):
            return results
        wide_args, wide_kwargs = tree_map(self._widened, (args, kwargs or {}))
        if "upsample" in op.name() and args[0].dtype != torch.float64:
            # A resize computes its source positions in float32, and that is one of its roundings.
            wide_args = (wide_args[0].float(), *wide_args[1:])
        operands = [each for each in tree_leaves(args) if torch.is_tensor(each)]
        for result, wide in zip(tree_leaves(results), tree_leaves(op(*wide_args, **wide_kwargs))):
            if torch.is_tensor(result) and not any(torch._C._is_alias_of(result, each) for each in operands):
                nudges = _is_float(result) and result.dtype not in _TRUSTED_BITS
                result.copy_(wide * (1 + self._shift * torch.finfo(result.dtype).eps / 4) if nudges else wide)
        return results

    def _widened(self, value):
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return torch.float64
        if not _is_float(value):
            return value
        if value.dtype not in _TRUSTED_BITS:
            return value.double()
        grid, steps = 1.5 + self._shift / 2, 2.0 ** _TRUSTED_BITS[value.dtype]
        mantissa, exponent = torch.frexp(value.double() * grid)
        return torch.ldexp((mantissa * steps).round() / steps, exponent.double()) / grid


def _is_float(value):
    return torch.is_tensor(value) and value.is_floating_point()


def _deviation(got, exact):
    """How many indices, NaNs and infinities differ, and the largest error and the norm of the errors elsewhere."""
    if not exact.is_floating_point():
        return torch.tensor([(got != exact).sum(), 0, 0], dtype=torch.float64)
    got, is_finite = got.double(), got.isfinite() & exact.isfinite()
    differs = ~is_finite & (got != exact) & ~(got.isnan() & exact.isnan())
    errors = torch.cat([(got - exact)[is_finite].abs(), got.new_zeros(1)])
    return torch.stack([differs.sum().double(), errors.max(), errors.norm()])


def _last_place(got, exact):
    """The deviation of a result that is off in its last bit everywhere, or in that of terms that have cancelled."""
    if not exact.is_floating_point():
        return torch.zeros(3, dtype=torch.float64)
    step = torch.finfo(got.dtype).eps
    finite = exact[exact.isfinite()]
    return _deviation(finite + finite.sign() * (finite.abs() * step / 4) + min(8 * step, 1e-6), finite)


@without_onednn
def why_wrong(source, call, results):
    """What is wrong with the ``results`` of one call of the program, or None."""
    source = _ASSERT.sub("", source)  # Under another rounding, the asserts need not hold.
    program, wide = Program(source), Program(source, dict.fromkeys(FLOATS, torch.float64))
    exact = wide.results(wide.function, wide.arguments(call))
    eager = program.results(program.function, program.arguments(call))
    if results.keys() != eager.keys():
        return f"it gives {list(results)}, and eager gives {list(eager)}"
    for name, got in results.items():
        if (got.dtype, got.shape) != (eager[name].dtype, eager[name].shape):
            return (
                f"{name} is {got.dtype}{list(got.shape)}, and eager's is {eager[name].dtype}{list(eager[name].shape)}"
            )
    deviations = {name: _deviation(got, exact[name]) for name, got in results.items()}
    explained = {name: _last_place(got, exact[name]) for name, got in results.items()}
    for run in itertools.count():
        wrong = [name for name in results if (deviations[name] > _MARGIN * explained[name]).any()]
        if not wrong:
            return None
        if run == _MOST_RUNS:
            return (
                f"{wrong[0]}: {_described(deviations[wrong[0]])}; rounding explains {_described(explained[wrong[0]])}"
            )
        args = program.arguments(call)
        with _OtherRounding(run):
            rounded = program.results(program.function, args)
        for name in wrong:
            explained[name] = explained[name].maximum(_deviation(rounded[name], exact[name]))


def _described(deviation):
    count, largest, norm = deviation.tolist()
    return f"{count:.0f} other indices or special values, and errors up to {largest:.2g} with a norm of {norm:.2g}"
