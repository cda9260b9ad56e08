"""Example and seeded property tests of the readers for results, detections and frame lists."""

import csv
import io
import json
from contextlib import suppress
from itertools import groupby

import numpy as np
import pytest

from data_pipelines.detections import FileDetector
from data_pipelines.layouts import open_dataset
from data_pipelines.layouts.base import read_frame_numbers
from posejax.evaluation.results import HEADER, read_results
from posejax.types import UserError
from tests import bop_data
from tests.bop_data import EXACT_RESULTS, IMAGE_IDS, IMAGE_SHAPE, OBJECT_IDS

DETECTION = {"scene_id": 2, "image_id": 3, "category_id": 1, "score": 0.5, "bbox": [10, 10, 40, 30]}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return open_dataset(bop_data.write_dataset(tmp_path_factory.mktemp("data")))


@pytest.fixture
def read_regions(dataset, tmp_path):
    def read_entries(entries):
        (path := tmp_path / "boxes.json").write_text(json.dumps(entries))
        detector = FileDetector(dataset, path)
        return {(frame.image_id, r.object_id): r for frame in dataset.frames for r in detector.get_regions(frame)}

    return read_entries


def format_random_dialect(rng, rows):
    """Return `rows` of 3 ids, a score, 9 + 3 pose values and a time as CSV text in a random dialect."""
    delimiter, decimal_mark, id_format = (
        str(rng.choice(x)) for x in ([*",;\t"], [*".,"], ["{:.0f}", "{:.1f}", "{:06.0f}"])
    )
    table = [
        [
            *map(id_format.format, row[:3]),
            str(row[3]),
            *(" ".join(map(str, x)) for x in (row[4:13], row[13:16])),
            str(row[16]),
        ]
        for row in rows
    ]
    table = [[field.replace(".", decimal_mark) for field in row] for row in table]
    if rng.random() < 0.7:
        order = rng.permutation(7)
        table = [["Results, run 2"]] * rng.integers(2) + [[row[i] for i in order] for row in [HEADER, *table]]
    buffer = io.StringIO(newline="")
    buffer.write("\ufeff" * rng.integers(2) + f"sep={delimiter}\n" * rng.integers(2))
    quoting, line_end = int(rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])), str(rng.choice(["\n", "\r\n", "\n\n"]))
    csv.writer(buffer, delimiter=delimiter, quoting=quoting, lineterminator=line_end).writerows(table)
    return buffer.getvalue()


def test_read_results_is_invariant_to_dialect(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "results.csv"
    for _ in range(200):
        values = rng.normal(size=(3, 14)) * 10.0 ** rng.integers(-6, 4, (3, 14))
        expected = np.column_stack([rng.integers(0, 5000, (3, 3)), values])
        path.write_bytes(format_random_dialect(rng, expected).encode())
        actual = [[*r[:4], *r.pose.rotation.ravel(), *1000 * r.pose.translation, r.seconds] for r in read_results(path)]
        np.testing.assert_allclose(actual, expected, rtol=1e-12)


def test_read_results_never_drops_corrupted_row(tmp_path):
    rng, path = np.random.default_rng(1), tmp_path / "results.csv"
    for _ in range(300):
        lines = EXACT_RESULTS[:3]
        line_index, position = rng.integers(3), rng.integers(len(lines[0]))
        text = rng.choice(["", ",", ";", " ", "x", "nan", "1e999", "-", ".", '"', "\0", "é"])
        lines[line_index] = lines[line_index][:position] + text + lines[line_index][position + 1 :]
        path.write_text("\n".join([",".join(HEADER)] * rng.integers(2) + lines), encoding="utf-8")
        with suppress(UserError):
            results = read_results(path)
            assert len(results) == 3 and all(np.isfinite(np.append(*result.pose)).all() for result in results)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2;1.000;1;1;1 0 0 0 1 0 0 0 1;0 0 1;-1", "im_id is '1.000'"),
        ("2;3;1,5;1;1 0 0 0 1 0 0 0 1;0 0 1;-1", "obj_id is '1,5'"),
        ("2;3;1;1;1 0 0 0 1 0 0 0 1;0.5 0 1,200;-1", "mixes"),
    ],
)
def test_read_results_rejects_ambiguous_number(tmp_path, line, message):
    (tmp_path / "a.csv").write_text(f"sep=;\n{';'.join(HEADER)}\n{line}\n")
    with pytest.raises(UserError, match=f"line 3: .*{message}"):
        read_results(tmp_path / "a.csv")


@pytest.mark.parametrize(
    "segmentation",
    [
        [[10, 10, 50, 10, 50, 40, 10, 40]],
        [10, 10, 50, 10, 50, 40, 10, 40],
        [[10, 10, 30, 10, 30, 40, 10, 40], [30, 10, 50, 10, 50, 40, 30, 40], [1, 1, 5, 5]],
    ],
)
def test_file_detector_rasterizes_polygons(read_regions, segmentation):
    expected = np.zeros(IMAGE_SHAPE, bool)
    expected[10:40, 10:50] = True
    np.testing.assert_array_equal(
        read_regions([{**DETECTION, "segmentation": segmentation}])[3, 1].read_mask(), expected
    )
    region = read_regions([{**DETECTION, "bbox": None, "segmentation": segmentation}])[3, 1]
    assert region.box.tolist() == [10, 10, 39, 29]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"score": np.nan}, "detection 1.*score is nan"),
        ({"score": np.inf}, "score is inf"),
        ({"bbox": [1, np.nan, 3, 4]}, "bbox is nan"),
        ({"category_id": 1.5}, r"category_id is 1\.5"),
        ({"category_id": 6}, r"category_id are 6, .* have 1, 5, 8"),
        ({"category_id": 0}, "1 too low"),
        ({"scene_id": 48}, "scene ids are 48, expected 2"),
        ({"bbox": [0.1, 0.2, 0.3, 0.4]}, "fractions of the image size"),
        ({"bbox": [40, 20, 60, 40]}, "corners"),
    ],
)
def test_file_detector_names_invalid_field(read_regions, fields, message):
    with pytest.raises(UserError, match=rf"boxes\.json.*{message}"):
        read_regions([{**DETECTION, "image_id": image_id, **fields} for image_id in IMAGE_IDS])


def test_file_detector_returns_best_entry_for_random_files(read_regions):
    rng = np.random.default_rng(2)
    for _ in range(20):
        entries, expected = [], {}
        for score in np.sort(rng.random(15)):
            image_id, object_id = int(rng.choice(IMAGE_IDS)), int(rng.choice(OBJECT_IDS))
            box, mask = rng.uniform(2, 30, 4).tolist(), rng.random(IMAGE_SHAPE) < rng.choice([0, 0.02, 1])
            counts = [0] * int(mask[0, 0]) + [len(list(run)) for _, run in groupby(mask.ravel("F"))]
            convert_id = rng.choice([int, float, str])
            ids = {"scene_id": convert_id(2), "image_id": convert_id(image_id), "category_id": convert_id(object_id)}
            entries.append(
                {**ids, "score": score, "bbox": box, "segmentation": {"size": IMAGE_SHAPE, "counts": counts}}
            )
            expected[image_id, object_id] = score, box, mask
        regions = read_regions(rng.permutation(entries).tolist())
        np.testing.assert_equal({key: (r.score, r.box.tolist(), r.read_mask()) for key, r in regions.items()}, expected)


def test_file_detector_raises_only_user_errors_for_random_fields(read_regions):
    rng = np.random.default_rng(3)
    scalars = [None, True, -1, 0, 3, 2.5, 1e30, 10**400, np.nan, "", "a", "3"]

    def sample_value(depth):
        value_type = rng.integers(3 if depth else 1)
        if value_type == 0:
            return scalars[rng.integers(len(scalars))]
        items = [sample_value(depth - 1) for _ in range(rng.choice([0, 2, 4, 6]))]
        return items if value_type == 1 else dict(zip(("size", "counts"), items))

    for _ in range(400):
        with suppress(UserError):
            entry = {**DETECTION, str(rng.choice([*DETECTION, *["segmentation"] * 3])): sample_value(2)}
            for region in read_regions([entry]).values():
                assert np.isfinite([region.score, *region.box]).all()
                assert region.read_mask is None or region.read_mask().dtype == bool


def test_read_frame_numbers_accepts_paths_and_rejects_other_text(tmp_path):
    (path := tmp_path / "test.txt").write_text(
        "# split 2\n0012\n13.0\nLINEMOD/cat2/JPEGImages/000014.jpg\ncolor15.jpg\n"
    )
    assert read_frame_numbers(path) == [12, 13, 14, 15]
    for line in ("Test frames of 2024", "1 2 3", "1,200", "1.5"):
        path.write_text(line)
        with pytest.raises(UserError, match="neither a frame number"):
            read_frame_numbers(path)
