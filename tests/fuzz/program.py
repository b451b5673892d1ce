"""A fuzzed program is Python source. It defines ``program``, the inputs of its ``CALLS``, ``GRAD`` and ``DYNAMIC``."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from inductor_ext._reports.probes import PROBES

FLOATS = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}

# This decorates the functions that run programs in eager, because oneDNN hangs on some long float16 filters.
without_onednn = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)


@dataclass(frozen=True)
class Input:
    shape: tuple
    kind: str  # It is a key of FLOATS, or "mask" or "index".
    seed: int
    scale: float = 1  # This is the typical magnitude of floats, or the bound of indices.
    # The dimensions lie in memory in this order, slowest first. By default they keep their own order.
    order: tuple = ()
    step: int = 1  # Neighbouring elements lie this far apart in memory.
    offset: int = 0
    ties: bool = False  # If it is true, the values are multiples of a half, so that many are equal.

    def tensor(self, device="cpu", dtypes=FLOATS):
        generator = torch.Generator().manual_seed(self.seed)
        count = self.offset + self.step * math.prod(self.shape)
        if self.kind == "index":
            storage = torch.randint(self.scale, (count,), generator=generator)
        elif self.kind == "mask":
            storage = torch.rand(count, generator=generator) < 0.4
        else:
            storage = torch.randn(count, generator=generator)
            storage = (storage * 2).round() / 2 if self.ties else storage
            storage = (storage * self.scale).to(FLOATS[self.kind]).to(dtypes[self.kind])
        order = self.order or range(len(self.shape))
        laid_out = storage.to(device)[self.offset :: self.step].view([self.shape[dim] for dim in order])
        return laid_out.permute([order.index(dim) for dim in range(len(order))]).detach()

    def __repr__(self):
        options = [f"{name}={value}" for name, value in vars(self).items() if value != getattr(Input, name, value)]
        return f"Input({', '.join([str(self.shape), repr(self.kind), str(self.seed), *options])})"


def math_attention(*args, **kwargs):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **kwargs)


def cond(flag, if_true, if_false, operands):
    """Calls ``torch.cond`` only when compiling, because in eager it would compile its branches."""
    if torch.compiler.is_compiling():
        return torch.cond(flag, if_true, if_false, operands)
    return (if_true if flag else if_false)(*operands)


def probe(name, *args):
    """Returns the first result of the probe that ``doctor`` shows under ``name``."""
    return tree_leaves(PROBES[name].fn(*args))[0]


def namespace(dtypes=FLOATS):
    """The names that a program may use."""
    helpers = {
        "Input": Input,
        "cond": cond,
        "probe": probe,
        "math_attention": math_attention,
        "safe_softmax": torch.ops.aten._safe_softmax,
    }
    return {"__name__": __name__, "torch": torch, "F": F, "inf": math.inf, **helpers, **dtypes}


class Program:
    """``dtypes`` says what the names of the float types stand for, so that the same source can run in float64."""

    def __init__(self, source, dtypes=FLOATS):
        names = namespace(dtypes)
        exec(compile(source, "fuzzed.py", "exec"), names)
        self.function, self.calls = names["program"], names["CALLS"]
        self.grad, self.dynamic = names["GRAD"], names["DYNAMIC"]
        self._dtypes = dtypes

    def arguments(self, call, device="cpu"):
        return [each.tensor(device, self._dtypes) for each in call]

    def results(self, function, args):
        """The outputs, the gradients and the inputs as the call leaves them, by name and on the CPU."""
        inputs = dict(zip(self.function.__code__.co_varnames, args))
        leaves = {name: x for name, x in inputs.items() if self.grad and x.is_floating_point()}
        for leaf in leaves.values():
            leaf.requires_grad_()
        outputs = function(*args)
        results = {f"output {number}": output for number, output in enumerate(outputs)}
        if live := [output for output in outputs if output.requires_grad]:
            seeds = [(torch.arange(output.numel()) % 7 - 2).view(output.shape).to(output) for output in live]
            gradients = torch.autograd.grad(live, list(leaves.values()), seeds, materialize_grads=True)
            results |= {f"the gradient of {name}": gradient for name, gradient in zip(leaves, gradients)}
        results |= {f"{name} after the call": x for name, x in inputs.items()}
        return {name: value.detach().cpu() for name, value in results.items()}
