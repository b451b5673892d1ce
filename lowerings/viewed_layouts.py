"""Keeps a reshape of a buffer right when Inductor pads strides.

Stock works out a reshape's strides from a layout that it has padded but not yet fixed. It may then give the buffer
other strides, and the reshape reads the wrong elements. A pool, a flatten and a sum show it on CUDA with torch 2.11.
Inductor has no hook for views, so ``View.create`` is wrapped. Outside our compiles the wrapper changes nothing.
"""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from torch._inductor import ir

from inductor_ext.lowerings.ir_helpers import storage_of

_is_on = ContextVar("inductor_ext fixes viewed layouts", default=False)


@contextlib.contextmanager
def fixed(is_on: bool) -> Iterator[None]:
    """Meanwhile, a buffer keeps the strides that it had when this thread reshaped it."""
    _wrap_views()
    outer = _is_on.set(is_on)
    try:
        yield
    finally:
        _is_on.reset(outer)


@functools.cache
def _wrap_views() -> None:
    stock = vars(ir.View)["create"].__func__

    @functools.wraps(stock)
    def create(cls: type, x: ir.IRNode, *args: Any, **kwargs: Any) -> ir.IRNode:
        view = stock(cls, x, *args, **kwargs)
        if _is_on.get() and isinstance(view, ir.ReinterpretView):
            buffer = storage_of(view)
            if isinstance(buffer, ir.Buffer) and isinstance(buffer.layout, ir.FlexibleLayout):
                buffer.freeze_layout_with_exact_strides(buffer.layout.stride)
        return view

    ir.View.create = classmethod(create)  # type: ignore[method-assign,assignment]
