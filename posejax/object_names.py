"""Resolution of the object names and ids that users give."""

from collections.abc import Iterable

from posejax.types import Objects, UserError

ObjectNames = str | Iterable[int | str]
"""Names or ids: an iterable, or a comma-separated string such as "cat,8"."""


def resolve_object_ids(objects: Objects, names: ObjectNames) -> list[int]:
    """Return the id for each of `names`, in order. Case matters only between names that differ in nothing else."""
    ids_by_text = {str(object_id): object_id for object_id in objects}
    if isinstance(names, str):
        names = [ids_by_text.get(name, name) for name in map(str.strip, names.split(",")) if name]
    ids = ids_by_text | {model.name.lower(): object_id for object_id, model in objects.items()}
    exact_ids = {key: object_id for object_id, model in objects.items() for key in (model.name, object_id)}
    object_ids = []
    for name in names:
        if (object_id := exact_ids.get(name, ids.get(str(name).lower()) if isinstance(name, str) else None)) is None:
            choices = ", ".join(f"{model.name} ({model.id})" for model in objects.values())
            raise UserError(f"There is no object {name!r}. The objects are: {choices}.")
        object_ids.append(object_id)
    return object_ids
