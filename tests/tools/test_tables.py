"""The tables in the documentation are those that ``make tables`` writes from the raw results."""

import json

import pytest

from inductor_ext.benchmarks import tables


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_the_page_is_up_to_date(page):
    text = page.read_text(encoding="utf-8")
    assert "<!-- table: " in text
    assert tables.with_tables(text) == text, "run make tables"


def test_a_marked_table_is_replaced_and_the_rest_is_kept(tmp_path, monkeypatch):
    def result(name, ours):
        times = {"copy": 1, "eager": 8, "stock": 2, "ours": ours}
        return dict(name=name, group="pool", shape=[1], bytes=9, microseconds=times, wrong=[], scratch_bytes=0)

    (tmp_path / "run.json").write_text(json.dumps({"results": [result("fast", 1), result("slow", 4)]}))
    monkeypatch.setattr(tables, "RESULTS", tmp_path)
    page = "<!-- table: over_copy run.json -->\n| stale |\n\n| kept |\n\n<!-- table: losses run.json -->\n"
    rows = [line for line in tables.with_tables(page).splitlines() if line.startswith("| ") and "÷" not in line]
    means = "| 2 | 8.00 | 2.00 | 2.00 |"
    assert rows == [f"| Adaptive pools {means}", f"| All {means}", "| kept |", "| `slow` | stock | 2.00 |"]
