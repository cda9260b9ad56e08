"""The page on which the output of `posejax label` is reviewed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from posejax.files import write_text


def write_contact_sheet(path: Path, scene_records: Mapping[int, Mapping[str, Any]]) -> None:
    """Write the images of `scene_records`, the contents of each `scene_labeling.json`, least confident first."""
    entries = [x | {"scene_id": scene_id} for scene_id, record in scene_records.items() for x in record["images"]]
    entries.sort(key=lambda entry: min((pose["confidence"] for pose in entry["poses"]), default=0))
    loader = jinja2.PackageLoader("posejax.evaluation", "")
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("contact_sheet.html.jinja")
    write_text(path, template.render(entries=entries))
