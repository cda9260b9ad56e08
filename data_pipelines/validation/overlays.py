"""Rendering of label diagnostics as overlay images."""

import numpy as np
from PIL import Image, ImageDraw

from data_pipelines.validation.diagnosis import Diagnostic
from posejax.evaluation.overlays import ESTIMATE_COLOR, GROUND_TRUTH_COLOR, Canvas


def draw_diagnostic(diagnostic: Diagnostic) -> Image.Image:
    """Draw `diagnostic.example` with the labeled outline in magenta and the corrected outline in green.

    The depth map, if there is one, is a second panel to the right of the RGB image.
    """
    sample, panels = diagnostic.example, [diagnostic.example.rgb]
    labeled_depth = sample.labels.pose.translation[2]
    caption = f"{diagnostic.group_name}: {sample.model.name} in {sample.frame}, labeled at z = {labeled_depth:.3g} m"
    if sample.depth is not None:
        near_depth, median_depth, far_depth = np.quantile(sample.depth[sample.depth > 0], [0.02, 0.5, 0.98])
        gray_levels = np.where(sample.depth > 0, np.interp(sample.depth, [near_depth, far_depth], [255, 40]), 0)
        panels.append(np.dstack([gray_levels.astype(np.uint8)] * 3))
        caption += f". Median measured depth: {median_depth:.3g} m"
    label_error = diagnostic.label_error
    corrected_labels_by_color = {GROUND_TRUTH_COLOR: label_error.correct_labels(sample.labels)} if label_error else {}
    canvases = [Canvas(panel) for panel in panels]
    for canvas in canvases:
        for color, labels in (corrected_labels_by_color | {ESTIMATE_COLOR: sample.labels}).items():
            canvas.draw_outline(sample.model, labels.pose, labels.intrinsics, color)
    image = Image.fromarray(np.hstack([np.asarray(canvas.image) for canvas in canvases]))
    ImageDraw.Draw(image).text((8, 8), caption, font_size=18, stroke_width=2, stroke_fill="black")
    return image
