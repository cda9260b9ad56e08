"""Object catalogs of the public benchmarks, used to identify a dataset regardless of its directory name."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from posejax.types import ObjectModel, Objects, UserError


class CatalogEntry(NamedTuple):
    """The metadata of one benchmark object."""

    name: str
    diameter_mm: float
    symmetric: bool = False  # as defined for ADD(-S) in the literature
    extents_mm: tuple[float, ...] = ()  # of the bounding box, from BOP's models_info.json


LINEMOD = {
    1: CatalogEntry("ape", 102.09865663, False, (75.9, 77.6, 91.8)),
    2: CatalogEntry("benchvise", 247.50624233, False, (215.7, 121.9, 219.4)),
    3: CatalogEntry("bowl", 167.35486092, True, (166.4, 165.3, 74.5)),
    4: CatalogEntry("camera", 172.49224865, False, (136.7, 143.0, 100.5)),
    5: CatalogEntry("can", 201.40358597, False, (100.8, 181.8, 193.7)),
    6: CatalogEntry("cat", 154.54551808, False, (67.0, 127.6, 117.5)),
    7: CatalogEntry("cup", 124.26430816, True, (117.6, 91.5, 94.6)),
    8: CatalogEntry("driller", 261.47178102, False, (229.5, 75.5, 208.0)),
    9: CatalogEntry("duck", 108.99920102, False, (104.4, 77.4, 85.7)),
    10: CatalogEntry("eggbox", 164.62758848, True, (150.2, 107.1, 69.2)),
    11: CatalogEntry("glue", 175.88933422, True, (36.7, 77.9, 172.8)),
    12: CatalogEntry("holepuncher", 145.54287471, False, (100.9, 108.5, 90.8)),
    13: CatalogEntry("iron", 278.07811733, False, (258.2, 118.5, 141.1)),
    14: CatalogEntry("lamp", 282.60129399, False, (203.1, 117.8, 213.1)),
    15: CatalogEntry("phone", 212.35825148, False, (93.9, 147.4, 184.7)),
}
LINEMOD_INTRINSICS = np.array([[572.4114, 0, 325.2611], [0, 573.57043, 242.04899], [0, 0, 1]])

YCBV = {
    1: CatalogEntry("002_master_chef_can", 172.063, False, (102.3, 102.4, 140.1)),
    2: CatalogEntry("003_cracker_box", 269.573, False, (71.7, 164.0, 213.5)),
    3: CatalogEntry("004_sugar_box", 198.377, False, (49.5, 94.0, 176.0)),
    4: CatalogEntry("005_tomato_soup_can", 120.543, False, (67.9, 67.8, 102.0)),
    5: CatalogEntry("006_mustard_bottle", 196.463, False, (97.2, 66.6, 191.4)),
    6: CatalogEntry("007_tuna_fish_can", 89.797, False, (85.5, 85.6, 33.5)),
    7: CatalogEntry("008_pudding_box", 142.543, False, (137.8, 128.8, 38.8)),
    8: CatalogEntry("009_gelatin_box", 114.053, False, (89.4, 101.1, 30.1)),
    9: CatalogEntry("010_potted_meat_can", 129.540, False, (102.1, 60.3, 83.6)),
    10: CatalogEntry("011_banana", 197.796, False, (108.9, 178.4, 36.7)),
    11: CatalogEntry("019_pitcher_base", 259.534, False, (149.0, 144.8, 242.6)),
    12: CatalogEntry("021_bleach_cleanser", 259.566, False, (102.4, 67.7, 250.6)),
    13: CatalogEntry("024_bowl", 161.922, True, (161.4, 161.1, 55.0)),
    14: CatalogEntry("025_mug", 124.990, False, (117.0, 93.1, 81.4)),
    15: CatalogEntry("035_power_drill", 226.170, False, (184.2, 187.4, 57.3)),
    16: CatalogEntry("036_wood_block", 237.299, True, (104.0, 103.5, 205.9)),
    17: CatalogEntry("037_scissors", 203.973, False, (96.1, 201.5, 15.7)),
    18: CatalogEntry("040_large_marker", 121.365, False, (21.0, 120.8, 18.9)),
    19: CatalogEntry("051_large_clamp", 174.746, True, (120.0, 171.3, 39.1)),
    20: CatalogEntry("052_extra_large_clamp", 217.094, True, (209.8, 164.4, 36.3)),
    21: CatalogEntry("061_foam_brick", 102.903, True, (52.6, 77.8, 51.1)),
}

CATALOGS: dict[str, Mapping[int, CatalogEntry]] = {"linemod": LINEMOD, "ycbv": YCBV, "custom": {}}


def detect_benchmark(objects: Objects) -> str:
    """Return the benchmark whose catalog matches the id, diameter and bounding box of all `objects`, or "custom"."""
    for benchmark, catalog in CATALOGS.items():
        if all(
            object_id in catalog and _matches_entry(model, catalog[object_id]) for object_id, model in objects.items()
        ):
            return benchmark
    return "custom"


def _matches_entry(model: ObjectModel, entry: CatalogEntry) -> bool:
    # The extents are sorted, so that a mesh with exchanged axes is still identified.
    extents_mm = 1000 * np.sort(np.ptp(model.mesh.vertices, axis=0))
    has_extents = np.allclose(extents_mm, sorted(entry.extents_mm), rtol=0, atol=0.01 * entry.diameter_mm)
    return has_extents and abs(1000 * model.diameter / entry.diameter_mm - 1) < 0.002


def get_linemod_id(path: Path) -> int:
    """Return the id of the LineMOD object named by `path`, a directory or a list file."""
    ids_by_name = {entry.name: object_id for object_id, entry in LINEMOD.items()} | {"cam": 4, "benchviseblue": 2}
    if (name := path.stem.lower().split("_")[0]) not in ids_by_name:
        raise UserError(
            f"{path}: {name!r} is not a LineMOD object name, expected one of {', '.join(ids_by_name)}. "
            "For other objects, use BOP's layout."
        )
    return ids_by_name[name]
