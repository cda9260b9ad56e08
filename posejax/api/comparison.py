"""`compare_evaluations`, the function behind `posejax compare`."""

from collections.abc import Iterable, Mapping

from posejax.api.arguments import to_tuple
from posejax.evaluation.compare import build_comparison_table
from posejax.evaluation.tables import Table
from posejax.evaluation.target_scores import read_target_scores
from posejax.files import read_json, translate_read_errors
from posejax.paths import parse_path, resolve_path
from posejax.types import PathLike, UserError


def compare_evaluations(
    directories: PathLike | Iterable[PathLike] | Mapping[str, PathLike], *, metric: str | None = None
) -> Table:
    """Return a table of one `metric`, by default the benchmark's, for each evaluation and the published figures.

    Evaluations that differ only in their seed share a column. The keys of a mapping replace the directories' names.
    """
    if isinstance(directories, Mapping):
        paths = {name: parse_path(directory) for name, directory in directories.items()}
    else:
        path_list = list(map(parse_path, to_tuple(directories)))
        paths = {resolve_path(path).name: path for path in path_list}
        paths = paths if len(paths) == len(path_list) else {str(path): path for path in path_list}
    if not paths:
        raise UserError("directories is empty. Give the --out of `posejax eval` or `posejax score`.")
    for path in paths.values():
        if not (path / "metrics.json").exists():
            raise UserError(f"{path} has no metrics.json. Give the --out of `posejax eval` or `posejax score`.")
    evaluations = {name: read_json(path / "metrics.json") for name, path in paths.items()}
    source = " or ".join(str(path / "metrics.json") for path in paths.values())
    with translate_read_errors(source, "the output of eval or score"):
        return build_comparison_table(evaluations, metric, lambda name, *keys: read_target_scores(paths[name], *keys))
