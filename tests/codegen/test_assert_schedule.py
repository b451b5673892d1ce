"""The assert nodes as the scheduler sees them, with each mechanism on and off.

PYTEST_DONT_REWRITE, or Dynamo would not know the assert statements.
"""

import pytest
import torch

from inductor_ext.codegen.asserts import nodes, schedule


class Seen(Exception):
    pass


def scheduled(target, fn, *args):
    """For each node that survives dead-code elimination, its kind and the kinds of those that it has to wait for."""

    def kind(node):
        if isinstance(node.node, (nodes.Check, nodes.Report)):
            return f"{'check' if isinstance(node.node, nodes.Check) else 'report'} {slots(node.node)}"
        if node.has_aliasing_or_mutation():
            return "write"
        return getattr(node.node.origin_node, "name", "other")

    def slots(effect):
        return ",".join(map(str, effect.messages)) if isinstance(effect, nodes.Report) else effect.slot

    def stop(survivors):
        kinds = {node.get_name(): kind(node) for node in survivors}
        seen.update({kind(node): {kinds[name] for name in node.ancestors} - {"other"} for node in survivors})
        raise Seen

    seen = {}
    with pytest.raises(Exception, match="Seen"):
        target.run(fn, *args, options={"_pre_fusion_custom_pass": stop, "ext.disable": "index"})
    return seen


def guarded(table, i, total):
    assert (i >= 0).all()
    assert (i < 4).all()
    rows = table[i]
    assert table.isfinite().all()
    total.zero_()
    return rows, table.cos()


ARGS = (torch.ones(4, 8), torch.tensor([1, 2]), torch.ones(5))


def test_asserts_survive_and_carry_their_edges(target):
    waits_for = scheduled(target, guarded, *ARGS)
    first = {"check 0", "check 1"}
    assert waits_for["check 0"] == waits_for["check 1"] == waits_for["check 2"] == waits_for["cos"] == set()
    assert waits_for["report 0,1"] == first
    assert waits_for["index"] == {*first, "report 0,1"}
    assert waits_for["report 2"] == {*first, "report 0,1", "check 2"}
    assert waits_for["write"] >= {"report 0,1", "report 2"}


def test_an_index_into_an_empty_tensor_is_guarded_though_nothing_is_loaded(target):
    def fn(table, i):
        assert (i < len(table)).all()
        return torch.embedding(table, i)

    assert "report 0" in scheduled(target, fn, torch.ones(0, 3), torch.tensor([0, 0]))["embedding"]


def test_without_the_edges_guarded_nodes_are_free_to_run_first(target, monkeypatch):
    monkeypatch.setattr(schedule, "_run_after", lambda node, earlier: None)
    waits_for = scheduled(target, guarded, *ARGS)
    assert not any(kind.startswith("report") for kind in waits_for["index"] | waits_for["write"])


def test_without_their_side_effects_asserts_are_dead_code(target, monkeypatch):
    monkeypatch.setattr(torch._inductor.scheduler.SchedulerNode, "has_side_effects", lambda self: False)
    monkeypatch.setattr(nodes.HostEffect, "has_side_effects", lambda self: False)
    assert not any(kind.startswith(("check", "report")) for kind in scheduled(target, guarded, *ARGS))
