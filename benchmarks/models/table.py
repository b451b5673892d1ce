"""The table of the models' results, which the command prints and the documentation shows."""

import statistics
from collections.abc import Iterator, Sequence

from inductor_ext.benchmarks.models.measure import ModelResult

# Each column has the name of its figure, the size of its unit, and its number of decimals.
_COLUMNS = {
    "Device ms": ("device_seconds", 1e-3, 2),
    "Wall ms": ("wall_seconds", 1e-3, 2),
    "Peak MB": ("peak_bytes", 1e6, 0),
    "First call, s": ("compile_seconds", 1, 0),
}


def rows(results: Sequence[ModelResult]) -> Iterator[list[str]]:
    """Yields the heading, a row for each model, and the geometric means of our figures over stock's."""
    columns = {title: each for title, each in _COLUMNS.items() if getattr(results[0].ours, each[0]) is not None}
    yield ["Stock → ours", "Times as fast", *columns]
    for result in results:
        pair = result.stock, result.ours
        cells = [
            " → ".join(f"{getattr(figures, name) / unit:.{decimals}f}" for figures in pair)
            for name, unit, decimals in columns.values()
        ]
        wrong = [backend for backend, figures in zip(("stock", "ours"), pair) if figures.is_wrong]
        yield [result.title + "".join(f" ({each} wrong)" for each in wrong), f"{result.speedup:.2f}", *cells]
    means = (statistics.geometric_mean(each.over_stock(name) for each in results) for name, _, _ in columns.values())
    speedup = statistics.geometric_mean(each.speedup for each in results)
    yield ["Geometric mean", f"{speedup:.2f}", *(f"{mean:.2f} of stock's" for mean in means)]
