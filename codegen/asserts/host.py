"""Writes the lines of a wrapper that read the flags of asserts, and raise for the first one that is set."""

from collections.abc import Mapping
from typing import Any

import sympy

from inductor_ext.codegen.asserts.text import Message, cpp_literal

_LONGEST_NUMBER = 24  # No int64 or float32 prints more characters.


def raise_in_python(wrapper: Any, name: str, flags: Any, messages: Mapping[int, Message]) -> None:
    tensor = flags.codegen_reference()
    wrapper.writeline(f"{name} = {tensor}.tolist()")
    for slot, message in messages.items():
        text = ascii(message.without_numbers)
        if len(message.texts) > 1:
            offender = f"{tensor}.view(torch.float32)[{2 * slot}]" if message.shows_float else f"{name}[{slot}]"
            numbers = ", ".join([offender, *map(wrapper.codegen_python_sizevar, message.sizes)])
            text = f"{message.template('%d')!a} % ({numbers},)"
        wrapper.writeline(f"if {name}[{slot}]: raise RuntimeError({text})")


def raise_in_cpp(wrapper: Any, name: str, flags: Any, messages: Mapping[int, Message]) -> None:
    for slot, message in messages.items():
        view = wrapper.codegen_reinterpret_view(flags, [], [], sympy.Integer(slot), wrapper.writeline)
        flag = f"{name}_failed{slot}"
        wrapper.writeline(f"auto {name}_flag{slot} = {view};")
        wrapper.codegen_tensor_item(flags.get_dtype(), f"{name}_flag{slot}", flag)
        wrapper.writeline(f"if ({flag}) {{ {_cpp_throw(wrapper, flag, message)} }}")


def _cpp_throw(wrapper: Any, flag: str, message: Message) -> str:
    if len(message.texts) == 1:
        return f"throw std::runtime_error({cpp_literal(message.without_numbers)});"
    template = message.template("%lld")
    sizes = [f"static_cast<long long>({wrapper.codegen_sizevar(size)})" for size in message.sizes]
    return (
        f"{'float' if message.shows_float else 'long long'} offender; std::memcpy(&offender, &{flag}, sizeof offender);"
        f" char text[{len(template.encode()) + _LONGEST_NUMBER * len(message.texts)}];"
        f" std::snprintf(text, sizeof text, {', '.join([cpp_literal(template), 'offender', *sizes])});"
        " throw std::runtime_error(text);"
    )
