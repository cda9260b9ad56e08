"""Layout of the report's charts, which the template renders as SVG."""

import colorsys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

_PLOT_LEFT, _PLOT_RIGHT, _PLOT_TOP, _PLOT_BOTTOM = 52, 404, 10, 230


def compute_ticks(min_value: float, max_value: float) -> np.ndarray:
    """Return ticks that span `min_value` to `max_value`, at a step of 1, 2 or 5 times a power of ten."""
    min_step = max(max_value - min_value, 1e-9) / 5
    candidate_steps = np.array([1, 2, 5, 10]) * 10 ** np.floor(np.log10(min_step))
    step = next(candidate for candidate in candidate_steps if candidate >= min_step * 0.999)
    first_index = np.floor(min_value / step + 1e-6)
    return step * np.arange(first_index, max(np.ceil(max_value / step - 1e-6), first_index + 1) + 1)


@dataclass
class Chart:
    """A line or scatter plot of named (x, y) series."""

    title: str
    x_label: str
    y_label: str
    series: Mapping[str, tuple[ArrayLike, ArrayLike]]
    is_scatter: bool = False
    y_max: float | None = None

    def compute_layout(self) -> dict[str, Any]:
        """Return the ticks and points in SVG coordinates. Both axes include zero."""
        x_values, y_values = (
            np.concatenate([[0], *(np.ravel(points[axis]) for points in self.series.values())]) for axis in (0, 1)
        )
        x_ticks = compute_ticks(x_values.min(), x_values.max())
        y_ticks = compute_ticks(y_values.min(), self.y_max or y_values.max())

        def map_to_svg(x: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
            svg_x = np.interp(x, x_ticks[[0, -1]], (_PLOT_LEFT, _PLOT_RIGHT))
            svg_y = np.interp(y, y_ticks[[0, -1]], (_PLOT_BOTTOM, _PLOT_TOP))
            return svg_x.round(1), svg_y.round(1)

        series_layouts = []
        for index, (name, points) in enumerate(self.series.items()):
            rgb = colorsys.hls_to_rgb((0.6 + 0.382 * index) % 1, 0.45 - 0.1 * (index // 8), 0.7)
            hex_color = "#" + bytes(round(255 * channel) for channel in rgb).hex()
            series_layouts.append({"name": name, "color": hex_color, "points": list(zip(*map_to_svg(*points)))})
        x_positions, y_positions = map_to_svg(x_ticks, y_ticks)
        return {
            "plot_bounds": (_PLOT_LEFT, _PLOT_RIGHT, _PLOT_TOP, _PLOT_BOTTOM),
            "x_ticks": [(position, f"{tick:g}") for position, tick in zip(x_positions, x_ticks)],
            "y_ticks": [(position, f"{tick:g}") for position, tick in zip(y_positions, y_ticks)],
            "series": series_layouts,
        }
