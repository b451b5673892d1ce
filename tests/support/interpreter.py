"""Runs Inductor's Triton output on CPU tensors, in Triton's interpreter.

It is made stricter than a GPU: an access outside the kernel's arguments raises, masked lanes load NaN, and each kernel
runs with its widest block.
"""

import dataclasses
import math
import os
import types

import numpy as np
import torch


def install():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported.
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime import interpreter

    triton.runtime.driver.set_active(types.SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
    builder = interpreter.interpreter_builder
    # Without ``debug``, the interpreter skips device asserts.
    builder.options = dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)
    builder.create_assert = _assert_all
    _allow_runtime_loop_bounds(interpreter)
    _allow_bool_arguments(interpreter)
    _round_to_bfloat16(interpreter)
    _multiply_bfloat16_matrices(interpreter)
    _round_fused_multiply_adds_once(interpreter)
    _map_libdevice(interpreter)
    _check_memory(interpreter)
    _patch_once_per_launch(interpreter)
    _launch_the_widest_block()


def _assert_all(condition, message):
    if not np.all(condition.data):
        raise RuntimeError(message)


def _allow_runtime_loop_bounds(interpreter):
    """Triton 3.6 calls ``int`` on a one-element array, which new NumPy refuses."""
    stock_patch = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        stock_patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch


def _patch_once_per_launch(interpreter):
    """The interpreter walks all of ``triton.language`` again at each call of a device function."""
    stock_patch, stock_launch, modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch(fn):
        if id(fn.__globals__) not in modules:
            modules.add(id(fn.__globals__))
            return stock_patch(fn)

    def launch(self, *args, **kwargs):
        modules.clear()
        return stock_launch(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch, launch


def _launch_the_widest_block():
    """Inductor interprets a kernel's first config, while a GPU tries them all.

    A reduction's first config has one row in each block. It has no idle lanes, so it would hide a missing mask.
    """
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    stock_run = CachingAutotuner.run

    def run(self, *args, **kwargs):
        self.configs.sort(key=lambda config: config.kwargs.get("XBLOCK", 1), reverse=True)
        return stock_run(self, *args, **kwargs)

    CachingAutotuner.run = run


def _allow_bool_arguments(interpreter):
    """Triton 3.6 rejects the ``bool`` that a scalar tensor on the CPU becomes."""
    convert = interpreter._implicit_cvt
    interpreter._implicit_cvt = lambda arg: convert(int(arg) if isinstance(arg, bool) else arg)


def _round_to_bfloat16(interpreter):
    """The interpreter's own conversion truncates."""
    import triton.language as tl

    stock_cast = interpreter.InterpreterBuilder.cast_impl

    def cast(self, source, dtype):
        if source.dtype.scalar == tl.bfloat16:
            source = interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        if dtype.scalar != tl.bfloat16:
            return stock_cast(self, source, dtype)
        bits = torch.from_numpy(source.data.astype(np.float32)).bfloat16().view(torch.uint16)
        return interpreter.TensorHandle(bits.numpy(), tl.bfloat16)

    interpreter.InterpreterBuilder.cast_impl = cast


def _multiply_bfloat16_matrices(interpreter):
    """The interpreter's ``tl.dot`` multiplies the bits of bfloat16 values as integers."""
    import triton.language as tl

    stock_dot = interpreter.InterpreterBuilder.create_dot

    def dot(self, a, b, *rest):
        a, b = (self.cast_impl(each, tl.float32) if each.dtype.scalar == tl.bfloat16 else each for each in (a, b))
        return stock_dot(self, a, b, *rest)

    interpreter.InterpreterBuilder.create_dot = dot


def _round_fused_multiply_adds_once(interpreter):
    """The interpreter's ``tl.fma`` rounds the product too, which moves the sources of a resize."""

    def fma(self, a, b, c):
        exact = a.data.astype(np.longdouble) * b.data + c.data
        return interpreter.TensorHandle(exact.astype(c.data.dtype), c.dtype.scalar)

    interpreter.InterpreterBuilder.create_fma = fma


def _map_libdevice(interpreter):
    import triton.language as tl
    from triton.language.extra import libdevice

    def lifted(function):
        def call(x, *others):
            result = function(x.handle.data, *(other.handle.data for other in others))
            dtype = tl.int1 if result.dtype == bool else x.dtype
            result = result if result.dtype == bool else result.astype(x.handle.data.dtype)
            return tl.tensor(
                interpreter.TensorHandle(result, dtype), tl.block_type(dtype, list(result.shape)) if x.shape else dtype
            )

        return call

    same_names = (
        "exp",
        "exp2",
        "expm1",
        "log",
        "log1p",
        "sqrt",
        "sin",
        "cos",
        "tanh",
        "isnan",
        "isinf",
        "trunc",
        "floor",
        "ceil",
    )
    functions = {name: getattr(np, name) for name in same_names}
    functions |= {"pow": np.power, "erf": np.vectorize(math.erf), "rsqrt": lambda x: 1 / np.sqrt(x)}
    for name, function in functions.items():
        setattr(libdevice, name, lifted(function))
    libdevice.fast_dividef = lambda dividend, divisor: dividend / divisor


def _check_memory(interpreter):
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    stock_prepare, stock_load, stock_store = (
        executor._init_args_hst,
        builder.create_masked_load,
        builder.create_masked_store,
    )
    storages = []

    def prepare(self, args, kwargs):
        args, kwargs = stock_prepare(self, args, kwargs)
        storages[:] = [arg.untyped_storage() for arg in args if isinstance(arg, torch.Tensor)]
        return args, kwargs

    def check(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            if not any(each.data_ptr() <= low and high < each.data_ptr() + each.nbytes() for each in storages):
                raise IndexError("a kernel reached outside its arguments")

    def load(self, pointers, mask, other, *rest):
        check(pointers, mask)
        loaded = stock_load(self, pointers, mask, other, *rest)
        # The interpreter drops `other=0.0` from a load of one element.
        if other is None and loaded.data.dtype.kind == "f" and loaded.data.size > 1:
            loaded.data = np.where(mask.data, loaded.data, loaded.data.dtype.type("nan"))
        return loaded

    def store(self, pointers, value, mask, *rest):
        check(pointers, mask)
        mask.data = mask.data.astype(bool)  # Triton 3.9 makes integers of a comparison of scalars that is broadcast.
        return stock_store(self, pointers, value, mask, *rest)

    executor._init_args_hst, builder.create_masked_load, builder.create_masked_store = prepare, load, store
