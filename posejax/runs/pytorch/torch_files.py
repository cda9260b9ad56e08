"""Read `torch.save` files without importing PyTorch or executing any code that they reference."""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors.numpy

from posejax.files import translate_read_errors
from posejax.types import UserError

MAX_CHECKPOINT_BYTES = 4 << 30
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {"Double": "<f8", "Float": "<f4", "Half": "<f2", "BFloat16": np.dtype(ml_dtypes.bfloat16)}
_STORAGE_DTYPES |= {"Long": "<i8", "Int": "<i4", "Short": "<i2", "Char": "i1", "Byte": "u1", "Bool": "?"}


class _TensorView(NamedTuple):
    """A view of a storage that has not been read yet. `offset` and `strides` are in elements, not bytes."""

    storage_key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that builds only containers, numbers and `_TensorView` objects, and rejects other globals."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file, encoding="latin1")  # DenseFusion's files were written by Python 2.
        self.path = path
        self.dtypes: dict[str, np.dtype] = {}  # by storage key

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda *arguments: _TensorView(*arguments[:4])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module in ("torch", "torch.cuda") and name.removesuffix("Storage") in _STORAGE_DTYPES:
            return name.removesuffix("Storage")
        raise UserError(
            f"{self.path} references the Python object {module}.{name}, and posejax runs no code from a file. "
            "Save only the weights, with torch.save(model.state_dict(), path)."
        )

    def persistent_load(self, persistent_id: Any) -> str:
        _, storage_type, storage_key, _, _, *view_metadata = persistent_id
        if any(view_metadata):
            raise ValueError(f"storage {storage_key!r} is an unsupported view. Save it again with PyTorch 1.0 or later")
        self.dtypes[storage_key] = np.dtype(_STORAGE_DTYPES[storage_type])  # type: ignore[call-overload]
        return storage_key


def _read_zip_file(path: Path) -> tuple[Any, dict[str, np.ndarray]]:
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_CHECKPOINT_BYTES:
            raise ValueError(f"its uncompressed size exceeds the limit of {MAX_CHECKPOINT_BYTES >> 30} GB")
        root_directory = archive.namelist()[0].split("/")[0]
        unpickler = _RestrictedUnpickler(archive.open(f"{root_directory}/data.pkl"), path)
        checkpoint = unpickler.load()
        storages = {
            key: np.frombuffer(archive.read(f"{root_directory}/data/{key}"), dtype)
            for key, dtype in unpickler.dtypes.items()
        }
        return checkpoint, storages


def _read_legacy_file(file: IO[bytes], path: Path) -> tuple[Any, dict[str, np.ndarray]]:
    """Read five pickles (magic number, version, system info, content, storage keys), then length-prefixed storages."""
    if _RestrictedUnpickler(file, path).load() != _LEGACY_MAGIC:
        raise ValueError("it does not start with the magic number of a torch.save file")
    for _ in range(2):
        _RestrictedUnpickler(file, path).load()
    unpickler = _RestrictedUnpickler(file, path)
    checkpoint, storages = unpickler.load(), {}
    for key in _RestrictedUnpickler(file, path).load():
        byte_count = int.from_bytes(file.read(8), "little") * unpickler.dtypes[key].itemsize
        if file.tell() + byte_count > path.stat().st_size:
            raise ValueError(f"it is truncated: storage {key!r} of {byte_count} bytes extends past the end of the file")
        storages[key] = np.frombuffer(file.read(byte_count), unpickler.dtypes[key])
    return checkpoint, storages


def read_state_dict(path: Path) -> dict[str, np.ndarray]:
    """Return the tensors in `path`, which is a safetensors file or a `torch.save` file in zip or legacy format.

    A `torch.save` file contains either a state dict or a checkpoint with one under the key "state_dict".
    """
    if path.suffix.lower() == ".safetensors":
        with translate_read_errors(path, "safetensors weights", safetensors.SafetensorError):
            return safetensors.numpy.load_file(path)
    with (
        translate_read_errors(path, "a PyTorch state dict", pickle.UnpicklingError, zipfile.BadZipFile),
        path.open("rb") as file,
    ):
        if path.stat().st_size > MAX_CHECKPOINT_BYTES:
            raise ValueError(f"its size exceeds the limit of {MAX_CHECKPOINT_BYTES >> 30} GB")
        checkpoint, storages = _read_zip_file(path) if file.peek(4)[:4] == b"PK\3\4" else _read_legacy_file(file, path)
        state_dict = {}
        for key, tensor in checkpoint.get("state_dict", checkpoint).items():
            if not isinstance(tensor, _TensorView):
                raise ValueError(f"its entry {key!r} has type {type(tensor).__name__}, expected a tensor")
            storage = storages[tensor.storage_key]
            byte_offset = tensor.offset * storage.itemsize
            byte_strides = [stride * storage.itemsize for stride in tensor.strides]
            # NumPy checks that the view is within the bounds of `storage`.
            view = np.ndarray(tensor.shape, storage.dtype, storage.view("u1"), byte_offset, byte_strides)
            state_dict[key.removeprefix("module.")] = view  # DataParallel adds this prefix.
        return state_dict
