"""The figures that others report, and how an evaluation's setup differs from theirs."""

import json
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from typing import Any

PUBLISHED = json.loads(resources.files(__package__).joinpath("published.json").read_bytes())


def get_published_names(benchmark: str) -> dict[str, str]:
    """Return the names of the objects that the published figures of `benchmark` cover, by id."""
    return PUBLISHED["test_sets"].get(benchmark, {}).get("objects", {})


def select_published_columns(metrics: Mapping[str, Any], metric_key: str) -> list[dict[str, Any]]:
    """Return the published columns for the benchmark of `metrics`, or none if it has other objects."""
    benchmark, names = metrics["benchmark"], get_published_names(metrics["benchmark"])
    if not any(names.get(key) == model["name"] for key, model in metrics["objects"].items()):
        return []
    return [x for x in PUBLISHED["columns"] if (x["benchmark"], x["metric"]) == (benchmark, metric_key)]


def diff_against_published(metrics: Mapping[str, Any], column: Mapping[str, Any]) -> Iterator[str]:
    """Yield the differences between the setup of `metrics` and that of a published `column`."""
    test_set = PUBLISHED["test_sets"][metrics["benchmark"]]
    if "counts" in test_set:
        image_count = sum(model["count"] for model in metrics["objects"].values())
        published_image_count = sum(test_set["counts"].get(object_key, 0) for object_key in metrics["objects"])
    else:
        image_count, published_image_count = metrics["images"], column.get("images", test_set["images"])
    if image_count != published_image_count:
        yield f"it covers {image_count:,} test images, not {published_image_count:,}"
    if not metrics["regions"].startswith("detections"):
        yield f"its regions are {'ground truth' if metrics['regions'] == 'truth' else metrics['regions']}"
    if set(metrics["objects"]) != set(test_set["objects"]):
        yield f'its row "all" has {len(metrics["objects"])} of their {len(test_set["objects"])} objects'


def format_source_notes(columns: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Yield a credit for each source of the published `columns`."""
    for source in dict.fromkeys(column["source"] for column in columns):
        methods = ", ".join(f"{x['method']} (from {x['regions']})" for x in columns if x["source"] == source)
        yield f"{methods}: as reported in {source}."
