"""Decoding of a calibration file into nested dicts and lists, independent of its syntax."""

import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from zipfile import BadZipFile

import numpy as np
import yaml

from posejax.files import check_size, read_bytes, read_json, read_text, translate_read_errors

EXPECTED_CONTENT = "camera intrinsics (fx, fy, cx and cy, or a 3 x 3 matrix)"
_MAX_ALIAS_VALUE_COUNT = 100_000
_NULL_VALUES = ("", "~", "null")
_COLMAP_PARAMETERS = {
    "SIMPLE_PINHOLE": "f cx cy",
    "PINHOLE": "fx fy cx cy",
    "SIMPLE_RADIAL": "f cx cy k1",
    "RADIAL": "f cx cy k1 k2",
    "OPENCV": "fx fy cx cy k1 k2 p1 p2",
    "FULL_OPENCV": "fx fy cx cy k1 k2 p1 p2 k3 k4 k5 k6",
    "OPENCV_FISHEYE": "fx fy cx cy k1 k2 k3 k4",
}


def _convert_element(element: ElementTree.Element) -> Any:
    if not len(element):
        return (element.text or "").strip().strip('"')
    if element[0].tag == "_":  # OpenCV's sequence
        return list(map(_convert_element, element))
    return {child.tag: _convert_element(child) for child in element}


def _normalize_value(value: Any, counter: Iterator[int], max_count: float) -> Any:
    """Return `value` with lowercase alphanumeric keys, without nulls, and with each matrix replaced by its data."""
    if next(counter) > max_count:
        raise ValueError(f"its YAML aliases expand to more than {_MAX_ALIAS_VALUE_COUNT:,} values")
    if isinstance(value, list):
        return [_normalize_value(item, counter, max_count) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {
        re.sub(r"^camera1?\.|[\W_]", "", key.lower()): _normalize_value(item, counter, max_count)
        for key, item in value.items()
        if item is not None and item not in _NULL_VALUES
    }
    if "<<" in value:  # YAML's merge key
        merged = fields.pop("")
        for defaults in merged if isinstance(merged, list) else [merged]:
            fields = defaults | fields
    return fields["data"] if isinstance(fields.get("data"), list | str) else fields


def _parse_colmap_camera(row: list[str]) -> dict[str, Any]:
    """Return the fields of a row of COLMAP's `cameras.txt`, where the first pixel's center is at 0.5."""
    fields = dict(zip(f"width height {_COLMAP_PARAMETERS[row[1]]}".split(), map(float, row[2:]), strict=True))
    principal_point = {key: fields[key] - 0.5 for key in ("cx", "cy")}
    return {"model": row[1], "fx": fields.get("f"), "fy": fields.get("f")} | fields | principal_point


def _parse_table(text: str) -> Any:
    """Return the numbers of a text matrix without its title lines, or by name if they are labeled, as in `fx = 600`."""
    text = re.sub(r"""#.*|(np\.)?array|["'\[\]]""", " ", text)
    if len(re.findall(r"(?m)^.*\w *[;\t] *[-+\w]", text)) > 1:
        text = re.sub(r"(?<=\d),(?=\d)", ".", text)  # decimal commas
    rows = [cells for line in text.splitlines() if (cells := re.sub("[,;=]", " ", line).split())]
    if colmap_rows := [row for row in rows if len(row) > 4 and row[1] in _COLMAP_PARAMETERS]:
        return list(map(_parse_colmap_camera, colmap_rows))
    if any(row[0].lower() == "fx" and len(row) == 2 for row in rows):
        return {row[0]: " ".join(row[1:]) for row in rows}
    for index, header in enumerate(rows):
        if "fx" in map(str.lower, header) and len(header) >= 4:
            value_rows = [row for row in rows[index + 1 :] if re.search(r"(?<!\w)\d", " ".join(row))]
            if any(len(row) != len(header) for row in value_rows):
                raise ValueError(f"each row needs one value for each of {', '.join(header):.200}")
            return [dict(zip(header, row)) for row in value_rows]
    numeric_lines = re.findall(r"(?m)^[\s,;]*[-+.]?\d.*", re.sub(r"(?m)^ *\w+ *=|[()]", " ", text))
    return re.sub("[,;]", " ", " ".join(numeric_lines)).split()


def _decode_file(path: Path) -> tuple[Any, float]:
    """Return the content of `path`, and the maximum number of values that it may expand to."""
    suffix = path.suffix.lower()
    if suffix == ".json":
        return read_json(path), np.inf
    if suffix == ".xml":
        return _convert_element(ElementTree.fromstring(read_bytes(path))), np.inf
    if suffix in (".npy", ".npz"):
        check_size(path)
        with path.open("rb") as file:
            arrays = np.load(file, allow_pickle=False)
            return arrays.tolist() if suffix == ".npy" else {key: arrays[key].tolist() for key in arrays}, np.inf
    text = read_text(path)
    if suffix not in (".yaml", ".yml") and len(re.findall(r'^[\s{]*[\w."]+ *:', text, re.MULTILINE)) < 2:
        return _parse_table(text), np.inf
    # BaseLoader ignores tags such as !!opencv-matrix, and shares the values of aliases instead of copying them.
    documents = yaml.load_all(text.replace("%YAML:", "#"), yaml.BaseLoader)
    return next(filter(None, documents), {}), len(text) + _MAX_ALIAS_VALUE_COUNT


def read_calibration_document(path: Path) -> Any:
    """Return the normalized content of a JSON, YAML, XML, NumPy or text file. Of a YAML stream, the first document."""
    error_types = (yaml.YAMLError, ElementTree.ParseError, BadZipFile, RecursionError, LookupError, MemoryError)
    with translate_read_errors(path, EXPECTED_CONTENT, *error_types):
        content, max_count = _decode_file(path)
        return _normalize_value(content, count(), max_count)
