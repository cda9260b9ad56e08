"""Reading and writing of BOP results files (one pose per line, in millimeters) and `poses.json` entries."""

import csv
import io
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from posejax.files import read_text, write_text
from posejax.parsing import parse_integer, parse_number
from posejax.types import CONFIDENCE_THRESHOLD, Objects, Pose, Prediction, Result, UserError

HEADER = ["scene_id", "im_id", "obj_id", "score", "R", "t", "time"]
_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 20  # above the header


def _parse_vector(text: str, field_name: str, length: int) -> np.ndarray:
    """Return the `length` numbers in `text`, which may have the brackets and commas of a printed list."""
    values = re.sub(r"[][]|,(?=\s)", " ", text).split()
    if len(values) != length:
        raise ValueError(f"{field_name} has {len(values)} values")
    if "." in text and any("," in value for value in values):
        raise ValueError(f"{field_name} is {text!r}, which mixes decimal points with commas")
    return np.array([parse_number(value, f"a value of {field_name}") for value in values])


def _parse_result(fields: list[str]) -> Result:
    if len(fields) < len(HEADER) or "".join(fields[len(HEADER) :]).strip():
        raise ValueError(f"the row has {len(fields)} fields")
    scene_id, image_id, object_id = map(parse_integer, fields[:3], HEADER)
    pose = Pose(_parse_vector(fields[4], "R", 9).reshape(3, 3), _parse_vector(fields[5], "t", 3) / 1000)
    seconds = parse_number(fields[6].strip() or -1, "time")
    return Result(scene_id, image_id, object_id, parse_number(fields[3], "score"), pose, seconds)


def _find_columns(fields: list[str]) -> list[int] | None:
    """Return the index in `fields` of each name in `HEADER`, or None if `fields` is not a header."""
    names = [re.sub(r"[ -]", "_", field.strip(" #\t\xa0").lower()) for field in fields]
    return [names.index(name.lower()) for name in HEADER] if all(name.lower() in names for name in HEADER) else None


def _detect_dialect(text: str) -> tuple[str, int]:
    """Return the delimiter under which a header or an estimate comes first, and the number of title lines."""
    lines = list(islice(io.StringIO(text), _MAX_TITLE_ROWS + 1))
    for line_index, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            with suppress(ValueError, csv.Error):
                fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                if _find_columns(fields):
                    return delimiter, line_index
                _parse_result(fields)
                return delimiter, 0  # Without a header, a preceding line may be a malformed estimate.
    return max(_DELIMITERS, key=text.lstrip().partition("\n")[0].count), 0


def read_results(path: Path) -> list[Result]:
    """Return the estimates in `path`, in file order. The header is optional; with it, any column order is valid."""
    if not (text := read_text(path)).strip():
        raise UserError(f"{path} is empty. Expected {','.join(HEADER)}, followed by one estimate per line.")
    text = re.sub(r'\A"?sep=."?|(?m:^#(?!\W*scene_id).*)', "", text)  # Excel's delimiter line, and comments
    delimiter, title_line_count = _detect_dialect(text)
    lines = islice(io.StringIO(text), title_line_count, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    results, column_indices, column_count = [], None, 0
    try:
        for fields in (row for row in reader if "".join(row).strip()):
            if not fields[0][:1].isdigit() and (header_indices := _find_columns(fields)):
                column_indices, column_count = header_indices, len(fields)
            elif column_indices is None:
                results.append(_parse_result(fields))
            elif len(fields) <= max(column_indices) or "".join(fields[column_count:]).strip():
                raise ValueError(f"the row has {len(fields)} fields, and the header has {column_count}")
            else:
                results.append(_parse_result([fields[index] for index in column_indices]))
    except (ValueError, csv.Error) as error:
        raise UserError(
            f"{path}, line {title_line_count + reader.line_num}: {error}. Expected {','.join(HEADER)}, "
            "with 9 space-separated values in R and 3 in t."
        ) from error
    return results


def write_results(path: Path, results: Iterable[Result]) -> None:
    """Write `results` to `path` in the BOP toolkit's CSV format."""
    writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
    writer.writerow(HEADER)
    for scene_id, image_id, object_id, score, pose, seconds in results:
        rotation, translation = (" ".join(map("{:.9g}".format, array.ravel())) for array in (pose[0], pose[1] * 1000))
        writer.writerow([scene_id, image_id, object_id, f"{score:.9g}", rotation, translation, f"{seconds:.6g}"])
    write_text(path, buffer.getvalue())


def serialize_prediction(prediction: Prediction, objects: Objects) -> dict[str, Any]:
    """Return `prediction` as an entry of `poses.json`, with None for a missing pose, uncertainty or box."""
    rotation, translation = (array.tolist() for array in prediction.pose) if prediction.pose else (None, None)
    uncertainty = None
    if prediction.covariance is not None and np.isfinite(prediction.covariance).all():
        translation_std, rotation_std = np.sqrt(np.abs(np.diag(prediction.covariance))).reshape(2, 3)
        uncertainty = {
            "translation": translation_std.tolist(),
            "rotation_degrees": np.rad2deg(rotation_std).tolist(),
            "covariance": prediction.covariance.tolist(),
        }
    return {
        "object_id": prediction.object_id,
        "name": objects[prediction.object_id].name,
        "confidence": prediction.score,
        "confident": prediction.score >= CONFIDENCE_THRESHOLD,
        "rotation": rotation,
        "translation": translation,
        "uncertainty": uncertainty,
        "box": None if prediction.box is None else prediction.box.tolist(),
    }
