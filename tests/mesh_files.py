"""Writers of small mesh files that follow the format specifications, and use no mesh library."""

import json
import struct
from io import BytesIO

import numpy as np
from PIL import Image

RED, GREEN, BLUE = np.eye(3, dtype=int) * 255
# A pyramid of four triangles that share their apex. The first two are red, and the others blue.
VERTICES = np.array([[0, 0, 50], [40, 0, 0], [0, 30, 0], [-40, 0, 0], [0, -30, 0]], float)
FACES = np.array([[0, 1, 2], [0, 2, 3], [0, 3, 4], [0, 4, 1]])
FACE_COLORS = np.array([RED, RED, BLUE, BLUE])
# Within the left and the right half of the texture.
CORNER_UV = np.array([[0.1, 0.2], [0.4, 0.2], [0.25, 0.8]]) + np.array([0, 0, 0.5, 0.5])[:, None, None] * [1, 0]
_STRUCT_CODES = {"float": "f", "uchar": "B", "ushort": "H", "int": "i"}


def encode_texture(*colors):
    """Return a PNG with one vertical stripe per color."""
    file = BytesIO()
    Image.fromarray(np.uint8([colors]).repeat(32, axis=0).repeat(16, axis=1)).save(file, "png")
    return file.getvalue()


def encode_ply(file_format, vertex_columns=None, face_columns=None, textures=(), vertices=VERTICES, faces=FACES):
    """Return a PLY file. The columns map a declaration such as "uchar red" to one value or list per row."""
    elements = {
        "vertex": {f"float {name}": column for name, column in zip("xyz", vertices.T)} | (vertex_columns or {}),
        "face": {"list uchar int vertex_indices": faces} | (face_columns or {}),
    }
    header, rows = ["ply", f"format {file_format} 1.0", *(f"comment TextureFile {name}" for name in textures)], []
    for (name, columns), row_count in zip(elements.items(), (len(vertices), len(faces))):
        header += [f"element {name} {row_count}", *(f"property {declaration}" for declaration in columns)]
        for row in zip(*columns.values()):
            codes, numbers = ">" if "big" in file_format else "<", []
            for declaration, value in zip(columns, row):
                is_list = declaration.startswith("list")
                codes += "B" * is_list + _STRUCT_CODES[declaration.split()[-2]] * np.size(value)
                numbers += [np.size(value)] * is_list + np.ravel(value).tolist()
            text = " ".join(map(str, numbers)).encode() + b"\n"
            rows.append(text if file_format == "ascii" else struct.pack(codes, *numbers))
    return "\n".join([*header, "end_header\n"]).encode() + b"".join(rows)


def encode_obj(face_materials="aaaa", uv=CORNER_UV, libraries="part.mtl"):
    lines = [f"mtllib {libraries}", *(f"v {x} {y} {z}" for x, y, z in VERTICES)]
    lines += [] if uv is None else [f"vt {u} {v}" for u, v in uv.reshape(-1, 2)]
    for index, (face, material) in enumerate(zip(FACES + 1, face_materials)):
        corners = [str(vertex) if uv is None else f"{vertex}/{3 * index + i}" for i, vertex in enumerate(face, 1)]
        lines += [f"usemtl {material}", f"f {' '.join(corners)}"]
    return "\n".join([*lines, ""]).encode()


def encode_stl(header=b"", attributes=(0, 0, 0, 0)):
    facets = [struct.pack("<12fH", 0, 0, 0, *VERTICES[face].ravel(), value) for face, value in zip(FACES, attributes)]
    return header.ljust(80) + struct.pack("<I", len(facets)) + b"".join(facets)


def encode_ascii_stl():
    facets = ["".join(f"vertex {x} {y} {z}\n" for x, y, z in VERTICES[face]) for face in FACES]
    facets = [f"facet normal 0 0 0\nouter loop\n{vertices}endloop\nendfacet\n" for vertices in facets]
    return "".join(f"solid a\n{''.join(solid)}endsolid a\n" for solid in (facets[:2], facets[2:])).encode()


def encode_glb(materials, attributes=None, **entries):
    """Return a GLB file with an equal number of faces per material. `attributes` are floats per face corner."""
    attributes = {"POSITION": VERTICES[FACES] / 1000, "TEXCOORD_0": CORNER_UV} | (attributes or {})
    blobs, accessors, primitives = [encode_texture(RED, BLUE)], [], []
    for index, material in enumerate(materials):
        indices = {}
        for name, values in attributes.items():
            rows = np.vstack(np.split(np.float32(values), len(materials))[index])
            indices[name] = len(accessors)
            vector_type = f"VEC{rows.shape[1]}"
            accessors.append({"bufferView": len(blobs), "componentType": 5126, "count": len(rows), "type": vector_type})
            blobs.append(rows.tobytes())
        primitives.append({"attributes": indices} | ({} if material is None else {"material": index}))
    blobs = [blob + b"\0" * (-len(blob) % 4) for blob in blobs]
    offsets = np.cumsum([0, *map(len, blobs)]).tolist()
    document = {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": primitives}],
        "materials": [material or {} for material in materials],
        "textures": [{"source": 0, "sampler": 0}],
        "samplers": [{}],
        "images": [{"bufferView": 0, "mimeType": "image/png"}],
        "accessors": accessors,
        "bufferViews": [{"buffer": 0, "byteOffset": i, "byteLength": len(blob)} for i, blob in zip(offsets, blobs)],
        "buffers": [{"byteLength": offsets[-1]}],
    }
    text = json.dumps(document | entries).encode()
    chunks = (b"JSON", text + b" " * (-len(text) % 4)), (b"BIN\0", b"".join(blobs))
    body = b"".join(struct.pack("<I", len(chunk)) + chunk_type + chunk for chunk_type, chunk in chunks)
    return b"glTF" + struct.pack("<II", 2, 12 + len(body)) + body
