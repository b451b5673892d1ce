"""FLOP formulas of matrix products, and of fused ops made of them: attention, encoder and recurrent layers."""

import functools
import math

from inductor_ext._flops.cost import Arguments, Cost, Formula, for_each, named


def _product(left: str, right: str, args: Arguments) -> Cost | None:
    """Either operand may be a vector. Operands that do not fit are left uncounted: a trace also holds failed calls."""
    *rows, depth = args[left]
    right_depth, columns = args[right][-2:] if len(args[right]) > 1 else (args[right][0], 1)
    written = math.prod(rows) * columns
    return Cost(2 * written * depth, written) if depth == right_depth else None


def _summed_products(args: Arguments) -> Cost | None:
    cost = _product("batch1", "batch2", args)
    return cost and Cost(cost.flops, args["batch1"][-2] * args["batch2"][-1])


def attention(args: Arguments) -> Cost:
    """Counts the two matrix products. A mask saves nothing, as in torch's counter."""
    query, key, value = args["query"], args["key"], args["value"]
    rows = math.prod(query[:-1])
    return Cost(2 * rows * key[-2] * (query[-1] + value[-1]), rows * value[-1])


def attention_backward(args: Arguments) -> Cost:
    """The backward computes the scores again, and then two products for each product of the forward."""
    query, key, value = args["query"], args["key"], args["value"]
    scores = math.prod(query[:-1]) * key[-2]
    return Cost(2 * scores * (3 * query[-1] + 2 * value[-1]), sum(map(math.prod, (query, key, value))))


def _multi_head_attention(args: Arguments) -> Cost:
    """Counts the attention with its four projections. Splitting the width into heads changes no count."""
    tokens = {name: named(args, name, "src") for name in ("query", "key", "value")}
    query, key, value = map(math.prod, tokens.values())
    return Cost(attention(tokens).flops + 2 * (2 * query + key + value) * tokens["query"][-1], query)


def _encoder_layer(args: Arguments) -> Cost:
    feed_forward = 2 * math.prod(args["src"][:-1]) * (math.prod(args["ffn_weight_1"]) + math.prod(args["ffn_weight_2"]))
    return Cost(_multi_head_attention(args).flops + feed_forward, math.prod(args["src"]))


def _recurrence(args: Arguments) -> Cost:
    """Each token meets every element of every weight matrix once. The op gets a list of weights, or each by a name."""
    weights = args["weight"] if "weight" in args else [args[name] for name in args if name.startswith("weight")]
    if not args.get("has_biases", True):  # OneDNN then gets two more matrices, which stand in for the biases.
        weights = weights[:2]
    tokens = math.prod(args["input"][:-1])
    return Cost(2 * tokens * sum(math.prod(each) for each in weights if len(each) == 2), tokens * args["hidden_size"])


def _recurrence_backward(args: Arguments) -> Cost:
    """The gradients of the inputs and states take the forward's products once more, and so do those of the weights."""
    has_weight_gradients = args.get("output_mask", [True])[-1]
    return Cost(_recurrence(args).flops * (1 + has_weight_gradients), math.prod(args["input"]))


_ATTENTIONS = [
    f"_scaled_dot_product_{kind}"
    for kind in (
        "flash_attention",
        "flash_attention_for_cpu",
        "efficient_attention",
        "cudnn_attention",
        "fused_attention_overrideable",
    )
]

# In eval mode, ``nn.MultiheadAttention`` and ``nn.TransformerEncoderLayer`` each run as one of these ops.
FUSED_LAYERS: dict[str, Formula] = {
    **for_each(_multi_head_attention, "_native_multi_head_attention"),
    **for_each(_encoder_layer, "_transformer_encoder_layer_fwd"),
}

PRODUCTS: dict[str, Formula] = {
    **for_each(functools.partial(_product, "self", "mat2"), "mm bmm _scaled_mm _int_mm"),
    **for_each(functools.partial(_product, "mat1", "mat2"), "addmm addmm_ _addmm_activation"),
    **for_each(functools.partial(_product, "batch1", "batch2"), "baddbmm baddbmm_"),
    **for_each(_summed_products, "addbmm addbmm_"),
    **for_each(functools.partial(_product, "self", "vec"), "mv"),
    **for_each(functools.partial(_product, "mat", "vec"), "addmv addmv_"),
    **for_each(functools.partial(_product, "self", "tensor"), "dot"),
    **for_each(functools.partial(_product, "self", "other"), "vdot"),
    **for_each(attention, " ".join(_ATTENTIONS)),
    **for_each(attention_backward, " ".join(f"{name}_backward" for name in _ATTENTIONS)),
    **FUSED_LAYERS,
    **for_each(_recurrence, "mkldnn_rnn_layer _cudnn_rnn miopen_rnn"),
    **for_each(_recurrence_backward, "mkldnn_rnn_layer_backward _cudnn_rnn_backward miopen_rnn_backward"),
}
