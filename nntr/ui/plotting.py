"""`--plot`: error against allowance, and where in time and gates the first wrong tensor is."""

import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from nntr.atomic import replacing, require_replaceable
from nntr.errors import require
from nntr.parity.locate import gate_names, largest_along, largest_by_gate, time_axis
from nntr.parity.measurements import Measurement
from nntr.parity.verdict import Verdict
from nntr.trace.base import Array

FORMATS = (".png", ".svg", ".pdf")
LOWEST, HIGHEST = 1e-2, 1e6  # of error / allowance
MOST_LABELS = 30
MATPLOTLIB_PDF = b"%PDF-1.4\n%\xac\xdc \xab\xba"  # how its PDF files start


def check_target(path: Path, force: bool) -> None:
    require(path.suffix.lower() in FORMATS, f"{path}: a plot must end in {', '.join(FORMATS)}")
    require(find_spec("matplotlib"), "--plot needs matplotlib: install nntr-parity[plot]")
    if not force:
        require_replaceable(path, "an earlier plot", _is_plot)


def _is_plot(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(2048)
    signed = head.startswith((b"\x89PNG", b"<?xml")) and b"Matplotlib" in head
    return signed or head.startswith(MATPLOTLIB_PDF)


def draw(verdict: Verdict, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    result = verdict.result
    panels = [_overview(verdict)]
    if verdict.measurements.mismatches:
        panels += _first_wrong(verdict)
    title = f"{Path(result.golden).name}: {result.status}"
    # Layer and file names are text, never formulas.
    with rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(figsize=(4.6 * len(panels) + 1.4, 4.4), layout="constrained")
        figure.suptitle(f"{title} ({', '.join(result.causes)})" if result.causes else title)
        axes = figure.subplots(1, len(panels), squeeze=False)[0]
        images = [_paint(ax, **panel) for ax, panel in zip(axes, panels)]
        bar = figure.colorbar(images[0], ax=axes, label="error / allowance (grey: not checked)")
        bar.set_ticks([-2, 0, 2, 4, 6], labels=["0.01", "1", "100", "1e4", "1e6"])
        with replacing(path) as [draft]:
            figure.savefig(draft, dpi=110)


def _paint(ax: Any, ratios: Array, title: str, x: Any, y: Any) -> Any:
    """`x` and `y` are each an axis label, or a list of names for the equal parts of the axis."""
    from matplotlib import colormaps
    from matplotlib.colors import ListedColormap
    from matplotlib.ticker import MaxNLocator

    # Blue below the allowance and red above it, with a sharp change at 1.
    passing = colormaps["Blues"](np.linspace(0.1, 0.6, 64))
    failing = colormaps["YlOrRd"](np.linspace(0.25, 1, 192))
    colours = ListedColormap(np.vstack([passing, failing])).with_extremes(bad="0.8")
    levels = np.log10(np.clip(ratios, LOWEST, HIGHEST))
    image = ax.imshow(levels, colours, vmin=-2, vmax=6, aspect="auto", interpolation="nearest")
    ax.set_title(title, fontsize=10)
    for axis, names, size, rule in (
        (ax.xaxis, x, ratios.shape[1], ax.axvline),
        (ax.yaxis, y, ratios.shape[0], ax.axhline),
    ):
        if isinstance(names, str):
            axis.set_label_text(names)
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            continue
        width, every = size / len(names), -(-len(names) // MOST_LABELS)
        centres = (np.arange(len(names)) + 0.5) * width - 0.5
        axis.set_ticks(centres[::every], names[::every])
        for edge in centres[:-1] + width / 2 if every == 1 else ():
            rule(edge, color="white", linewidth=1.5)
    return image


def _overview(verdict: Verdict) -> dict[str, Any]:
    graph, measured = verdict.evidence.graph, verdict.measurements.iterations
    rows = {node.name: row for row, node in enumerate(graph.nodes)}
    worst = np.full((len(rows), verdict.result.iterations), np.nan)
    for iteration, measurements in enumerate(measured):
        for key, measurement in measurements.items():
            cell = rows[graph.slots[key].layer], iteration
            worst[cell] = np.fmax(worst[cell], _ratio(measurement))
    title = "each layer's worst tensor"
    return {"ratios": worst, "title": title, "x": "iteration", "y": list(rows)}


@np.errstate(all="ignore")
def _ratio(measurement: Measurement) -> float:
    compared = [m for m in (measurement, measurement.own_scale) if m is not None]
    return max(float(_clean(np.divide(m.error, m.allowed))) if m.error else 0 for m in compared)


def _first_wrong(verdict: Verdict) -> list[dict[str, Any]]:
    graph, measurements = verdict.evidence.graph, verdict.measurements
    key, first = next(iter(measurements.mismatches.items()))
    node = graph.node(first.layer)
    slots, spec = graph.slots, node.spec
    ratios = {key: _clean(values) for key, values in measurements.first_ratios.items()}
    axis, gates = time_axis(spec, slots[key]), gate_names(node, slots[key])
    own: dict[str, Any] = {"title": first.address, "x": list(gates) or "last axis", "y": "row"}
    if axis is None:
        own["ratios"] = ratios[key].reshape(-1, (1, *slots[key].shape)[-1])
    else:
        by_step = np.moveaxis(ratios[key], axis, 2).max(axis=(0, 1))
        own |= {"ratios": by_step, "x": "unit (worst of the batch)", "y": "time step"}

    # No stored tensor has both axes: time comes from a sequence, and gates from the gradients.
    steps = [largest_along(r, n) for k, r in ratios.items() if (n := time_axis(spec, slots[k]))]
    names = list(spec.gates())
    gated = [
        largest_by_gate(r, len(names)) for k, r in ratios.items() if gate_names(node, slots[k])
    ]
    if not (steps and gated):
        return [own]
    crossed = np.minimum.outer(steps[0], np.max(gated, axis=0))
    title = "time by gate: the lesser of the step's\nerror in dx and the gate's in the gradients"
    return [own, {"ratios": crossed, "title": title, "x": names, "y": "time step"}]


def _clean(ratios: Array) -> Array:
    return np.nan_to_num(ratios, nan=HIGHEST, posinf=HIGHEST)
