"""Parsing of a PLY file into arrays.

trimesh's parser accepts truncated ASCII files, and rejects binary files that mix triangles with other polygons.
"""

import re
from typing import Literal, NamedTuple

import numpy as np

_TYPE_CODES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4", "float": "f4"}


class Element(NamedTuple):
    """The columns of an element by property name. A list property is flattened, and has its `list_lengths`."""

    values: dict[str, np.ndarray]
    list_lengths: dict[str, np.ndarray]


class _Property(NamedTuple):
    name: str
    dtype: np.dtype
    stored_dtype: np.dtype
    stored_length_dtype: np.dtype | None  # None unless the property is a list


def _parse_property(words: list[str], file_format: str) -> _Property:
    """Parse `TYPE NAME` or `list LENGTH_TYPE TYPE NAME`. The body of an ASCII file is stored as float64."""
    dtypes = [np.dtype(_TYPE_CODES.get(word, word)) for word in words[words[0] == "list" : -1]]
    byte_order: Literal[">", "<"] = ">" if "big" in file_format else "<"
    stored = [np.dtype(float) if file_format == "ascii" else dtype.newbyteorder(byte_order) for dtype in dtypes]
    return _Property(words[-1].lower(), dtypes[-1], stored[-1], stored[0] if words[0] == "list" else None)


def _read_uniform_rows(body: bytes, offset: int, properties: list[_Property], max_row_count: int) -> np.ndarray:
    """Return up to `max_row_count` consecutive rows at `offset` whose lists are as long as those of the first row."""
    fields: list[tuple] = []
    lengths, row_size = {}, 0
    for name, _, dtype, length_dtype in properties:
        length = 1
        if length_dtype is not None:
            if offset + row_size + length_dtype.itemsize > len(body):
                return np.zeros(0)
            length = lengths[f"{name} length"] = int(np.frombuffer(body, length_dtype, 1, offset + row_size)[0])
            fields.append((f"{name} length", length_dtype))
            row_size += length_dtype.itemsize
        fields.append((name, dtype, (length,)))
        row_size += length * dtype.itemsize
    rows = np.frombuffer(body, fields, min(max_row_count, (len(body) - offset) // row_size), offset)
    for field, length in lengths.items():
        rows = rows[: np.append(rows[field] != length, True).argmax()]
    return rows


def _read_element(
    body: bytes, offset: int, name: str, row_count: int, properties: list[_Property]
) -> tuple[Element, int]:
    """Return the element at `offset` in `body`, and the offset of its end."""
    blocks, remaining_count, block_size = list[np.ndarray](), row_count, row_count
    while remaining_count:
        rows = _read_uniform_rows(body, offset, properties, min(block_size, remaining_count))
        if not len(rows):
            raise ValueError(f"the file is truncated after {row_count - remaining_count} of {row_count} {name} rows")
        blocks.append(rows)
        offset, remaining_count, block_size = offset + rows.nbytes, remaining_count - len(rows), 2 * len(rows) + 16
    element = Element({}, {})
    for key, dtype, _, length_dtype in properties:
        values = np.concatenate([rows[key].ravel() for rows in blocks])
        element.values[key] = values.astype(dtype if dtype.kind == "f" or values.dtype.kind != "f" else np.int64)
        if length_dtype is not None:
            element.list_lengths[key] = np.concatenate([rows[f"{key} length"] for rows in blocks]).astype(int)
    return element, offset


def parse_ply(contents: bytes) -> tuple[dict[str, Element], list[str]]:
    """Return the nonempty elements of the PLY file `contents` by name, and the names of its texture files."""
    if not (header := re.match(rb"(?is)\s*ply(\r\n|\s).*?[\r\n][ \t]*end_header[ \t]*(?:\1|\r?\n|\Z)", contents)):
        raise ValueError("the header, from ply to end_header, is missing or truncated")
    declarations: list[tuple[str, int, list[_Property]]] = []
    file_format, body, texture_names = "", contents[header.end() :], []
    for line in header[0].decode(errors="replace").splitlines():
        match line.split():
            case ["format", format_name, *_]:
                file_format = format_name.lower()
            case ["element", name, row_count] if row_count.isdigit():
                declarations.append((name, int(row_count), []))
            case ["property", *words]:
                declarations[-1][2].append(_parse_property(words, file_format))
            case [_, keyword, _, *_] if keyword.lower() == "texturefile":
                texture_names.append(line.split(maxsplit=2)[2])
    if file_format == "ascii":
        body = np.fromstring(body, sep=" ").tobytes() if body.strip() else b""
    elements, offset = {}, 0
    for name, count, properties in declarations:
        if count and properties:
            elements[name], offset = _read_element(body, offset, name, count, properties)
    if body[offset:].strip():
        raise ValueError("the file has more data than the element counts and properties in its header declare")
    return elements, texture_names
