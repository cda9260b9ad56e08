"""Interpretation of the fields that calibration tools write. Keys are lowercase and alphanumeric."""

import math
import re
from typing import Any, NamedTuple

import numpy as np

from posejax.geometry.cameras import compute_window_intrinsics
from posejax.geometry.distortion import Distortion, create_distortion, is_fisheye_model
from posejax.types import UserError

Fields = dict[str, Any]

_MATRIX_KEY = r"(color|rgb)?(camk|k|m|mtx|(camera|cam|calibration)(matrix|mat)|(camera)?intrinsics?(matrix)?)"
_SCALAR_KEYS = ("fx|flx", "fy|fly", "ppx|cx|u0", "ppy|cy|v0")
_COEFFICIENTS_KEY = (
    r"(?!.*(undist|depth|std|err|cent|model|type|radial|tangential))(.*dist(?!ance).*|(cam)?d|kc|coef.*)"
)
_COEFFICIENT_NAMES = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6", "s1", "s2", "s3", "s4", "taux", "tauy")
_DISTORTION_MODEL_KEY, _CAMERA_MODEL_KEY = "(lens)?dist(ortion)?(model|type)?", "(camera|lens|projection)?(model|type)+"
_UNSUPPORTED_MODEL = r".*(omni|fisheye|sphere|equirect|theta|division).*|ds|e?ucm|fov|mei"
_DEPTH_SCALE_KEY = "(png)?depth(scale|units?|(map|scale|unitscale)?factor)|factordepth"
_MAX_TANGENTIAL_COEFFICIENT = 0.01


class Camera(NamedTuple):
    """The calibration in a camera file. Only `intrinsics` is required."""

    intrinsics: np.ndarray
    image_sizes: tuple[tuple[int, ...], ...] = ()  # width and height, in both orders if the file does not name them
    depth_scale: float | None = None  # in the convention of the tool that wrote it: see `resolve_depth_unit`
    distortion: Distortion | None = None
    is_crop: bool = False


def _find_keys(fields: Fields, pattern: str) -> list[str]:
    return [key for key, value in fields.items() if re.fullmatch(pattern, key) and not isinstance(value, dict)]


def _parse_numbers(fields: Fields, key: str) -> list[float]:
    value = fields[key]
    try:
        numbers = np.array(re.sub(r"[][,;]", " ", value).split() if isinstance(value, str) else value, float).ravel()
    except (ValueError, TypeError, OverflowError) as error:
        raise UserError(f"{key} must be numeric, got {value!r:.200}.") from error
    if not np.isfinite(numbers).all():
        raise UserError(f"{key} must be finite, got {value!r:.200}.")
    return numbers.tolist()


def _find_number(fields: Fields, pattern: str) -> float | None:
    if not (keys := _find_keys(fields, pattern)):
        return None
    if len(numbers := _parse_numbers(fields, keys[0])) != 1:
        raise UserError(f"{keys[0]} must be one number, got {fields[keys[0]]!r:.200}.")
    return numbers[0]


def _is_enabled(fields: Fields, pattern: str) -> bool:
    return any(str(fields[key]).lower() in ("1", "1.0", "true", "yes") for key in _find_keys(fields, pattern))


def _has_intrinsics(fields: Fields) -> bool:
    return bool(_find_keys(fields, f"{_MATRIX_KEY}|{_SCALAR_KEYS[0]}"))


def _collect_cameras(fields: Fields, name: str = "") -> dict[str, Fields]:
    """Return the fields of each camera in `fields` by its nested key, including those of the enclosing levels."""
    children = {key: value for key, value in fields.items() if isinstance(value, dict)}
    shared_fields = {key: value for key, value in fields.items() if key not in children or key == "roi"}
    for key, child in children.items():
        if re.fullmatch(_COEFFICIENTS_KEY, key):
            for child_key, value in child.items():
                is_model, is_vector = child_key in ("model", "type", "name"), re.match("param|values", child_key)
                shared_fields["distortionmodel" if is_model else "d" if is_vector else child_key] = value
            if not any(re.fullmatch(f"{_COEFFICIENTS_KEY}|k1|radial.*|param.*|values|model|type", x) for x in child):
                raise UserError(f"{key} has the entries {list(child)}, expected k1, k2, ... or coefficients.")
        elif re.fullmatch("(image)?(size|resolution)|lens", key) and not _has_intrinsics(child):
            shared_fields |= child
        elif "depth" in key and (scale_keys := _find_keys(child, f"{_DEPTH_SCALE_KEY}|scale|units?")):
            shared_fields["depthscale"] = child[scale_keys[0]]
    if _has_intrinsics(fields):
        return {name: shared_fields}
    cameras = [_collect_cameras(child, f"{name} {key}".strip()) for key, child in children.items()]
    return {key: shared_fields | camera for group in cameras for key, camera in group.items()}


def _select_camera(content: Any) -> Fields:
    if isinstance(content, list) and content and all(isinstance(item, dict) for item in content):
        content = {str(index): item for index, item in enumerate(content)}
    cameras = _collect_cameras(content if isinstance(content, dict) else {"k": content})
    if not cameras:
        raise UserError("There is no entry 'fx' or 'K'. Expected fx, fy, cx and cy, or a 3 x 3 matrix.")
    color_names = [name for name in cameras if re.search("colou?r|rgb", f"{name} {cameras[name].get('rostopic')}")]
    if len(names := color_names or list(cameras)) > 1:
        raise UserError(f"There are several cameras: {', '.join(names):.200}. Keep only the one that took the images.")
    return cameras[names[0]]


def _parse_intrinsics(fields: Fields) -> np.ndarray:
    if keys := _find_keys(fields, _MATRIX_KEY):
        numbers = _parse_numbers(fields, keys[0])
    else:
        numbers = []
        for pattern, name in zip(_SCALAR_KEYS, ("fx", "fy", "cx", "cy")):
            if (number := _find_number(fields, pattern)) is None:
                raise UserError(f"There is no entry {name!r}. Expected fx, fy, cx and cy, or a 3 x 3 matrix.")
            numbers.append(number)
    if len(numbers) == 4:
        fx, fy, cx, cy = numbers
        return np.array([[fx, _find_number(fields, "skew") or 0, cx], [0, fy, cy], [0, 0, 1]])
    if len(numbers) not in (9, 12, 16):
        raise UserError(f"The intrinsics have {len(numbers)} numbers, expected a 3 x 3 matrix, or fx, fy, cx and cy.")
    matrix = np.reshape(numbers, (-1, 3 if len(numbers) == 9 else 4))[:3, :3]
    return matrix.T if matrix[2, 0] and not matrix[0, 2] else matrix  # Open3D and MATLAB use column-major order.


def _parse_model_name(fields: Fields) -> str | None:
    """Return the name of the distortion model, or None if the file does not state one."""
    # A key such as `model` can also hold a product name, so only known names count.
    camera_models = [str(fields[key]) for key in _find_keys(fields, _CAMERA_MODEL_KEY)]
    names = [name for name in camera_models if is_fisheye_model(name) or re.fullmatch(_UNSUPPORTED_MODEL, name.lower())]
    names += ["fisheye"] * _is_enabled(fields, "(is|use)?fisheye(model)?")
    names += [fields[key] for key in _find_keys(fields, _DISTORTION_MODEL_KEY) if _is_name(fields[key])]
    names += [name for name in camera_models if is_fisheye_model(name) is not None]
    return next(iter(names), None)


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and value[:1].isalpha() and value.lower() not in ("nan", "inf", "true", "false")


def _parse_distortion(fields: Fields) -> Distortion | None:
    model = _parse_model_name(fields)
    is_fisheye = bool(model and is_fisheye_model(model))
    vectors = {
        key: _parse_numbers(fields, key)
        for key in _find_keys(fields, _COEFFICIENTS_KEY)
        if not _is_name(fields[key]) and str(fields[key]).lower() not in ("true", "false")
    }
    named = {name: number for name in _COEFFICIENT_NAMES if (number := _find_number(fields, name)) is not None}
    for prefix, pattern in (("k", "(dist.*)?radial.*"), ("p", "(dist.*)?tangential.*")):  # as MATLAB writes them
        for key in _find_keys(fields, pattern):
            named |= {f"{prefix}{index}": number for index, number in enumerate(_parse_numbers(fields, key), 1)}
    if named:
        is_four_radial = model is None and named.keys() == {"k1", "k2", "k3", "k4"}
        if is_four_radial and named["k4"]:
            raise UserError("k1 to k4 without p1 and p2 are ambiguous. Add distortion_model: fisheye or opencv.")
        names = ("k1", "k2", "k3", "k4") if is_fisheye else _COEFFICIENT_NAMES
        vectors["k1, k2, ..."] = [named.get(name, 0.0) for name in names]
    if len({tuple(np.trim_zeros(vector, "b")) for vector in vectors.values()} - {()}) > 1:
        raise UserError(f"The distortion coefficients in {' and '.join(vectors)} differ. Keep only the color camera's.")
    coefficients = max(vectors.values(), key=any, default=[])
    if model is None and len(coefficients) == 4 and max(map(abs, coefficients[2:])) > _MAX_TANGENTIAL_COEFFICIENT:
        raise UserError(
            f"The distortion coefficients {coefficients} can be k1, k2, p1 and p2, or a fisheye's k1 to k4. "
            "Add distortion_model: opencv or fisheye."
        )
    if model and not is_fisheye and not any(coefficients) and not re.fullmatch(_UNSUPPORTED_MODEL, model.lower()):
        return None
    return create_distortion(coefficients, model or "opencv")


def _parse_image_sizes(fields: Fields) -> tuple[tuple[int, ...], ...]:
    width, height = _find_number(fields, "(image|img)?width|w"), _find_number(fields, "(image|img)?height|h")
    if width and height:
        return ((round(width), round(height)),)
    for key in _find_keys(fields, "(camera|image)?resolution|(image|img)(size|shape)|dim"):
        if len(numbers := re.findall(r"\d+(?:\.\d*)?", str(fields[key]))) in (2, 3) and all(map(float, numbers)):
            size = tuple(round(float(number)) for number in numbers[:2])
            return size, size[::-1]
    return ()


def _apply_region_of_interest(camera: Camera, fields: Fields) -> Camera:
    """Apply the `roi` and the binning of a ROS CameraInfo, whose other fields describe the full sensor."""
    roi = fields["roi"] if isinstance(fields.get("roi"), dict) else {}
    x, y, width, height = (_find_number(roi, key) or 0 for key in ("xoffset", "yoffset", "width", "height"))
    binning = np.array([max(_find_number(fields, key) or 1, 1) for key in ("binningx", "binningy")])
    if not camera.image_sizes or not ((width and height) or binning.max() > 1):
        return camera
    size = np.array((width, height) if width and height else camera.image_sizes[0])
    return camera._replace(
        intrinsics=compute_window_intrinsics(camera.intrinsics, (binning - 1) / 2 + np.array([x, y]), binning),
        image_sizes=(tuple(map(math.floor, size / binning)),),
        is_crop=camera.is_crop or tuple(size) != camera.image_sizes[0],
    )


def parse_camera(content: Any) -> Camera:
    """Return the color camera in `content`, a result of `read_calibration_document`."""
    fields = _select_camera(content)
    if (depth_scale := _find_number(fields, _DEPTH_SCALE_KEY)) is not None and depth_scale <= 0:
        raise UserError(f"depth_scale must be positive, got {depth_scale:g}.")
    intrinsics, is_crop = _parse_intrinsics(fields), _is_enabled(fields, "iscrop")
    camera = Camera(intrinsics, _parse_image_sizes(fields), depth_scale, _parse_distortion(fields), is_crop)
    return _apply_region_of_interest(camera, fields)
