"""The pieces of NVIDIA's assembly language that checks and traps use. In each, ``$1`` is nonzero for a failure."""

from inductor_ext.codegen.asserts.text import Message

# It stores the int64 ``$3`` at the address ``$2``.
STORE_IF = "{ .reg .pred fails; setp.ne.b32 fails, $1, 0; @fails st.global.b64 [$2], $3; }"

_DECLARATIONS = (
    ".extern .func (.param .b32 count) vprintf(.param .b64 template, .param .b64 numbers);",
    ".extern .func __assertfail(.param .b64 text, .param .b64 file, .param .b32 line, .param .b64 function,"
    " .param .b64 width);",
    ".reg .pred leaves; .reg .b32 word; .reg .b64 first, second;",
)


def print_and_trap_if(message: Message) -> str:
    """Returns code that prints ``message`` with the operands from ``$2`` on, and then fails a device assert.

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
        "setp.eq.b32 leaves, $1, 0; @leaves bra PASSED;",
        "atom.global.exch.b32 word, [has_failed], 1; setp.ne.b32 leaves, word, 0; @leaves exit;",
        "cvt.f64.f32 first, $2;" if message.shows_float else "mov.b64 first, $2;",
        "st.global.b64 [numbers], first;",
        *(f"st.global.b64 [numbers + {8 * place}], ${2 + place};" for place in range(1, count)),
        "cvta.global.u64 first, template; cvta.global.u64 second, numbers; call (word), vprintf, (first, second);",
        "cvta.global.u64 first, text; cvta.global.u64 second, origin;",
        "call __assertfail, (first, second, 0, second, 1); trap; PASSED:",
    ]
    return f"{{ {' '.join(lines)} }}"


def _string(name: str, text: str) -> str:
    data = [*text.encode(), 0]
    return f".global .b8 {name}[{len(data)}] = {{{','.join(map(str, data))}}};"
