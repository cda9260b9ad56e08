"""The names of BOP's datasets and results files, and the scoring parameter that depends on them."""

import math
import re
from dataclasses import replace
from itertools import pairwise

from posejax.types import VSD_DELTA, Dataset, UserError

_BOP_NAMES = {
    *("lm", "lmo", "tless", "tudl", "tyol", "ruapc", "icmi", "icbin", "itodd", "itoddmv", "hb", "hbs", "ycbv"),
    *("hope", "hopev2", "hot3d", "handal", "ipd", "xyzibd"),
}


def find_bop_name(text: str) -> str | None:
    """Return the name of the BOP dataset that `text` mentions, as in "T-LESS" or "itodd_base", or None."""
    words = re.findall(r"[a-z0-9]+", text.lower())
    candidates = [*(first + second for first, second in pairwise(words)), *words]
    return next((name for name in candidates if name in _BOP_NAMES), None)


def get_vsd_delta(bop_name: str | None) -> float:
    """Return the occlusion tolerance of VSD in meters, which the toolkit selects by the dataset's name."""
    return 0.005 if bop_name in ("itodd", "itoddmv") else VSD_DELTA


def override_vsd_delta(dataset: Dataset, vsd_delta_mm: float | None) -> Dataset:
    """Return `dataset` with the occlusion tolerance `vsd_delta_mm`, or unchanged if that is None."""
    if vsd_delta_mm is None:
        return dataset
    if not 0 < vsd_delta_mm < math.inf:
        raise UserError(f"vsd_delta_mm must be positive and finite, got {vsd_delta_mm}.")
    return replace(dataset, vsd_delta=vsd_delta_mm / 1000)


def format_submission_name(dataset_name: str, split_directory_name: str, sensor: str = "") -> str:
    """Return `DATASET-SPLIT[-TYPE][_SENSOR]`, whose parts contain none of the toolkit's separators."""
    dataset, *split_parts, sensor = (
        re.sub(r"[\W_]", "", part) for part in (dataset_name, *split_directory_name.split("_", 1), sensor)
    )
    return "-".join([dataset or "data", *split_parts]) + (f"_{sensor}" if sensor else "")
