"""The pieces of NVIDIA's assembly language that checks and traps use. In each, ``$1`` is zero or an offender."""

from inductor_ext.codegen.asserts.text import Message

# ``$2`` is the address of the flag.
STORE_UNLESS_ZERO = "{ .reg .pred fails; setp.ne.b64 fails, $1, 0; @fails st.global.b64 [$2], $1; }"

# The declaration of ``__assertfail`` must agree with the one that Triton writes for a device assert in the same kernel.
_DECLARATIONS = (
    ".extern .func (.param .b32 count) vprintf(.param .b64 template, .param .b64 numbers);",
    ".extern .func __assertfail(.param .b64 text, .param .b64 file, .param .b32 line, .param .b64 function,"
    " .param .b64 width) .noreturn;",
    ".reg .pred leaves; .reg .b32 word; .reg .b64 first, second;",
)


def print_and_trap_unless_zero(message: Message) -> str:
    """Returns code that prints ``message`` with its operands, and then fails a device assert.

    A device assert takes a constant text, so the numbers go through ``vprintf``. Only the first thread to arrive
    prints. The others leave the kernel, since a trap of theirs could stop that thread before it has printed.
    """
    count = 1 + len(message.sizes)
    lines = [
        *_DECLARATIONS,
        _string("template", message.template("%lld") + "\n"),
        _string("text", message.without_numbers),
        _string("origin", "inductor-ext"),
        f".global .b64 numbers[{count}]; .global .b32 has_failed;",
        "setp.eq.b64 leaves, $1, 0; @leaves bra PASSED;",
        "atom.global.exch.b32 word, [has_failed], 1; setp.ne.b32 leaves, word, 0; @leaves exit;",
        "cvt.u32.u64 word, $1; cvt.f64.f32 first, word;" if message.shows_float else "mov.b64 first, $1;",
        "st.global.b64 [numbers], first;",
        *(f"st.global.b64 [numbers + {8 * place}], ${1 + place};" for place in range(1, count)),
        "cvta.global.u64 first, template; cvta.global.u64 second, numbers; call (word), vprintf, (first, second);",
        "cvta.global.u64 first, text; cvta.global.u64 second, origin;",
        "call __assertfail, (first, second, 0, second, 1); PASSED:",
    ]
    return f"{{ {' '.join(lines)} }}"


def _string(name: str, text: str) -> str:
    data = [*text.encode(), 0]
    return f".global .b8 {name}[{len(data)}] = {{{','.join(map(str, data))}}};"
