"""The Triton functions with which a depthwise kernel adds products to its sums.

On NVIDIA's GPUs they hide their instructions from LLVM. It would gather the sums of a loop into long vectors, and in
Triton 3.6 that can abort the process. That need ends once Triton tells LLVM's vectoriser which GPU it builds for.

One function takes several products, because Triton's build time grows with the number of operations that it sees.
"""

from collections.abc import Sequence

import torch
from torch._inductor.utils import triton_type

from inductor_ext.codegen.common.target import TritonTarget

Factors = tuple[str, str]


class MultiplyAdds:
    """Writes calls of those functions, and collects the source of the ones that were called."""

    def __init__(self, target: TritonTarget, dtype: torch.dtype) -> None:
        self._has_ptx, self._dtype = target.has_ptx, dtype
        self._kind, self._register = ("f64", "d") if dtype == torch.float64 else ("f32", "f")
        self._functions: dict[str, str] = {}

    @property
    def source(self) -> str:
        return "".join(self._functions.values())

    def added(self, total: str, products: Sequence[Factors], mask: str | None = None) -> str:
        """Returns an expression that adds ``products`` to ``total`` in order, in the lanes in which ``mask`` holds."""
        name = f"add_{len(products)}_products{'_where' if mask else ''}"
        if name not in self._functions:
            factors = [(f"a{number}", f"b{number}") for number in range(len(products))]
            body = (self._in_ptx if self._has_ptx else self._in_triton)(factors, bool(mask))
            self._functions[name] = (
                f"\n@triton.jit\ndef {_call(name, 'total', factors, mask and 'mask')}:\n    return {body}\n"
            )
        return _call(name, total, products, mask)

    def _in_triton(self, factors: Sequence[Factors], is_masked: bool) -> str:
        result = "total"
        for a, b in factors:
            result = f"tl.fma({a}, {b}, {result})"
        return f"tl.where(mask, {result}, total)" if is_masked else result

    def _in_ptx(self, factors: Sequence[Factors], is_masked: bool) -> str:
        kind, operands = self._kind, ["total", *(each for pair in factors for each in pair)]
        registers = "=" + ",".join(self._register * (len(operands) + 1))
        steps = [f".reg .{kind} sum", f"mov.{kind} sum, $1"]
        if is_masked:
            steps += [".reg .pred p", f"setp.ne.b32 p, ${len(operands) + 1}, 0"]
        steps += [f"{'@p ' * is_masked}fma.rn.{kind} sum, ${a}, ${a + 1}, sum" for a in range(2, len(operands), 2)]
        code = f"{{ {'; '.join(steps)}; mov.{kind} $0, sum; }}"
        if is_masked:
            operands, registers = [*operands, "mask.to(tl.int32)"], f"{registers},r"
        arguments = f"[{', '.join(operands)}], {triton_type(self._dtype)}, True, 1"
        return f'tl.inline_asm_elementwise("{code}", "{registers}", {arguments})'


def _call(name: str, total: str, products: Sequence[Factors], mask: str | None) -> str:
    return f"{name}({', '.join([total, *(each for pair in products for each in pair), *filter(None, [mask])])})"
