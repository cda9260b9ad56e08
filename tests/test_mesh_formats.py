"""Colors, textures and geometry of mesh files as exporters write them."""

import numpy as np
import pytest
import trimesh

from data_pipelines.io.custom_meshes import read_custom_objects
from data_pipelines.io.meshes import MeshFile, read_mesh
from posejax.geometry.meshes import sample_surface_colors, sample_surface_points
from posejax.types import UserError
from tests.mesh_files import (
    BLUE,
    CORNER_UV,
    FACE_COLORS,
    FACES,
    GREEN,
    RED,
    VERTICES,
    encode_ascii_stl,
    encode_glb,
    encode_obj,
    encode_ply,
    encode_stl,
    encode_texture,
)

PLY_FORMATS = ["ascii", "binary_little_endian", "binary_big_endian"]
TEXCOORD = {"list uchar float texcoord": CORNER_UV}
CORNER_COLORS = FACE_COLORS[:, None].repeat(3, axis=1) / 255
BLACK, BROWN_FACTOR, BROWN = (0, 0, 0), [0.5, 0.2, 0.05, 1], (188, 124, 63)  # 1.055 x^(1 / 2.4) - 0.055


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes a file beside the red and blue `texture.png`, and returns its path."""

    def write_contents(name, contents):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return tmp_path / name

    write_contents("texture.png", encode_texture(RED, BLUE))
    return write_contents


def assert_pyramid_colors(path, expected_colors=(RED, BLUE)):
    """Check the colors at y > 0 and y < 0, both per pixel and per vertex."""
    mesh = read_mesh(path, 1.0, edge_length=0.02 if path.suffix == ".glb" else 20)
    samples = sample_surface_points(mesh, 300), sample_surface_colors(mesh, 300)
    for points, colors in (samples, (mesh.vertices[mesh.faces].mean(axis=1), mesh.colors[mesh.faces].mean(axis=1))):
        np.testing.assert_allclose(255 * colors, np.where(points[:, 1:2] > 0, *expected_colors), atol=0.01)


def name_channels(declaration, colors):
    return {declaration.format(name): column for name, column in zip(("red", "green", "blue"), colors.T)}


@pytest.mark.parametrize("file_format", PLY_FORMATS)
@pytest.mark.parametrize(
    ("face_columns", "textures"),
    [
        (TEXCOORD, ["texture.png"]),
        (TEXCOORD | {"int texnumber": [1, 1, 0, 0]}, ["blue.png", "red one.png"]),
        (name_channels("uchar {}", FACE_COLORS), []),
        (name_channels("float diffuse_{}", FACE_COLORS / 255), []),
    ],
)
def test_ply_face_colors_and_texcoords_keep_seams_and_scoring_vertices(write_file, file_format, face_columns, textures):
    write_file("blue.png", encode_texture(BLUE))
    write_file("red one.png", encode_texture(RED))
    path = write_file("part.ply", encode_ply(file_format, None, face_columns, textures))
    assert_pyramid_colors(path)
    np.testing.assert_array_equal(MeshFile(path, 1.0).scoring_mesh.vertices, VERTICES)


@pytest.mark.parametrize("extra_columns", [{}, {"float s": np.zeros(5), "float t": np.ones(5)}])
@pytest.mark.parametrize(
    ("declaration", "scale"),
    [
        ("uchar {}", 1),
        ("uchar diffuse_{}", 1),
        ("ushort {}", 257),
        ("int {}", 1),
        ("float {}", 1),
        ("float {}", 1 / 255),
    ],
)
def test_read_mesh_keeps_ply_vertex_colors(write_file, declaration, scale, extra_columns):
    colors = np.random.default_rng(0).integers(0, 256, (5, 3))
    path = write_file("part.ply", encode_ply("ascii", name_channels(declaration, scale * colors) | extra_columns))
    np.testing.assert_allclose(255 * read_mesh(path, 1.0).colors, colors, atol=1e-3)


@pytest.mark.parametrize("file_format", [*PLY_FORMATS, "obj"])
def test_read_mesh_triangulates_mixed_and_concave_polygons(write_file, file_format):
    outline = [[2, 0], [2, 1], [1, 1], [1, 2], [0, 2], [0, 0], [3, 0], [3, 1], [4, 0]]
    vertices, polygons = np.pad(np.array(outline, float), ((0, 0), (0, 1))), [range(6), [0, 6, 7, 1], [6, 8, 7]]
    if file_format == "obj":
        lines = [f"v {x} {y} 0" for x, y in outline] + ["f " + " ".join(str(i + 1) for i in face) for face in polygons]
        path = write_file("part.obj", "\n".join(lines))
    else:
        path = write_file("part.ply", encode_ply(file_format, vertices=vertices, faces=polygons))
    mesh = read_mesh(path, 1.0)
    assert trimesh.Trimesh(mesh.vertices, mesh.faces).area == pytest.approx(3 + 1 + 0.5)


def create_material(factor=None, **reference):
    entries = {"baseColorFactor": factor, "baseColorTexture": reference}
    return {"pbrMetallicRoughness": {key: value for key, value in entries.items() if value}}


SHIFT = {"KHR_texture_transform": {"offset": [0.5, 0]}}
GLOSSY = {"extensions": {"KHR_materials_pbrSpecularGlossiness": {"diffuseTexture": {"index": 0}}}}
GLB_CASES = {
    "texture": (encode_glb([create_material(index=0)]), (RED, BLUE)),
    "color and material": (encode_glb([create_material([1, 1, 1, 1])], {"COLOR_0": CORNER_COLORS}), (RED, BLUE)),
    "linear color": (encode_glb([None], {"COLOR_0": CORNER_COLORS / 2}), ((188, 0, 0), (0, 0, 188))),
    "texture x factor": (encode_glb([create_material([1, 1, 0, 1], index=0)]), (RED, BLACK)),
    "texture x factor x color": (
        encode_glb([create_material([0.5, 1, 0.4, 1], index=0)], {"COLOR_0": CORNER_COLORS * [1, 1, 0.5]}),
        ((188, 0, 0), (0, 0, 124)),
    ),
    "one factor": (encode_glb([create_material(BROWN_FACTOR)]), (BROWN, BROWN)),
    "two factors": (encode_glb([create_material(BROWN_FACTOR), create_material([0, 0, 1, 1])]), (BROWN, BLUE)),
    "texture and factor": (encode_glb([create_material(index=0), create_material(BROWN_FACTOR)]), (RED, BROWN)),
    "second uv set": (encode_glb([create_material(index=0, texCoord=1)], {"TEXCOORD_1": 1 - CORNER_UV}), (BLUE, RED)),
    "transform": (encode_glb([create_material(index=0, extensions=SHIFT)]), (BLUE, RED)),
    "mirrored": (
        encode_glb([create_material(index=0)], {"TEXCOORD_0": CORNER_UV + 1}, samplers=[{"wrapS": 33648}]),
        (BLUE, RED),
    ),
    "specular-glossiness": (encode_glb([GLOSSY]), (RED, BLUE)),
    "external image": (encode_glb([create_material(index=0)], images=[{"uri": "t%65xture.png"}]), (RED, BLUE)),
}


@pytest.mark.parametrize("name", GLB_CASES)
def test_read_mesh_computes_gltf_base_color(write_file, name):
    contents, expected_colors = GLB_CASES[name]
    assert_pyramid_colors(write_file("part.glb", contents), expected_colors)


@pytest.mark.parametrize(
    ("library", "obj_arguments", "expected_colors"),
    [
        ("Kd 1 0 0", {"uv": None}, (RED, RED)),
        ("Kd 0 1 0 # green", {}, (GREEN, GREEN)),
        ("Kd 1 0 0\nnewmtl b\nKd 0 0 1", {"face_materials": "aabb", "uv": None}, (RED, BLUE)),
        ("Kd 1 0 0", {"face_materials": "aagg", "libraries": "part.mtl other one.mtl"}, (RED, GREEN)),
        ("map_Kd texture.png\nnewmtl b\nKd 0 1 0", {"face_materials": "aabb"}, (RED, GREEN)),
        ("Kd 0.8 0.8 0.8\nmap_Kd -s 1 1 1 texture.png", {}, (RED, BLUE)),
        ("Kd 1 1 0\nmap_Kd texture.png", {}, (RED, BLACK)),
        ("\tmap_Kd -blendu on -o 0.5 0 -mm 0 1 -bm 0.2 texture.png", {}, (BLUE, RED)),
        ("map_Kd -s 2 texture.png", {"uv": CORNER_UV / 2 + 20}, (RED, BLUE)),
        ("map_Kd -clamp on texture.png", {"uv": CORNER_UV + 1}, (BLUE, BLUE)),
        (r"map_Kd C:\Users\a b\Maps\GREEN 1.PNG", {}, (GREEN, GREEN)),
    ],
)
def test_read_mesh_applies_mtl_statements(write_file, library, obj_arguments, expected_colors):
    write_file("maps/green 1.png", encode_texture(GREEN))
    write_file("other one.mtl", "newmtl g\nKd 0 1 0")
    write_file("part.mtl", f"\ufeffnewmtl a\r\n{library}\r\n")
    assert_pyramid_colors(write_file("part.obj", encode_obj(**obj_arguments)), expected_colors)


def test_read_mesh_repeats_texture_of_one_of_several_materials(write_file):
    write_file("part.mtl", "newmtl a\nmap_Kd texture.png\nnewmtl b\nKd 0 1 0\n")
    mesh = read_mesh(write_file("part.obj", encode_obj("aabb", VERTICES[FACES, :2] / 20)), 1.0)
    (x, y, _), colors = sample_surface_points(mesh, 1000).T, 255 * sample_surface_colors(mesh, 1000)
    expected = np.where(y[:, None] > 0, np.where(x[:, None] % 20 < 10, RED, BLUE), GREEN)
    assert np.mean(abs(colors - expected).max(axis=1) < 30) > 0.9


def test_read_mesh_resolves_relative_obj_indices_and_keeps_vertex_colors_beside_material(write_file):
    write_file("part.mtl", "newmtl a\nKd 0.8 0.8 0.8\n")
    lines = ["mtllib part.mtl", "usemtl a"]
    for face, (red, green, blue) in zip(FACES, FACE_COLORS):
        lines += [*(f"  v\t{x} {y} {z} {red} {green} {blue}" for x, y, z in VERTICES[face]), "f -3 -2 -1 # face"]
    assert_pyramid_colors(path := write_file("part.obj", "\n".join(lines)))
    np.testing.assert_array_equal(read_mesh(path, 1.0).vertices, VERTICES[FACES].reshape(-1, 3))


@pytest.mark.parametrize(
    ("header", "attributes"),
    [(b"solid", [0xFC00, 0xFC00, 0x801F, 0x801F]), (b"COLOR=\0\0\xff\xff", [0x1F, 0x1F, 0x8000, 0x8000])],
)
def test_read_mesh_decodes_stl_facet_colors(write_file, header, attributes):
    assert_pyramid_colors(write_file("part.stl", encode_stl(header, attributes)))


@pytest.mark.parametrize(
    ("name", "contents", "expected_message"),
    [
        ("part.obj", encode_obj(), "absent.png"),
        ("part.obj", encode_obj(libraries="absent.mtl"), "absent.mtl"),
        ("part.ply", encode_ply("ascii", None, TEXCOORD, ["absent.png"]), "absent.png"),
        ("part.ply", encode_ply("ascii", None, TEXCOORD, ["damaged.png"]), "damaged.png"),
        ("child/part.ply", encode_ply("ascii", None, TEXCOORD, ["../texture.png"]), "texture.png"),
        ("part.glb", encode_glb([create_material(index=0)], images=[{"uri": "absent.png"}]), "absent.png"),
        ("part.glb", encode_glb([create_material(index=0)], images=[{"uri": "damaged.png"}]), "part.glb"),
        ("part.glb", encode_glb([create_material(index=0, texCoord=1)]), "TEXCOORD_1"),
        ("part.glb", encode_glb([None], extensionsRequired=["KHR_draco_mesh_compression"]), "draco"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_mesh_names_missing_resource(write_file, caplog, name, contents, expected_message):
    write_file("part.mtl", "newmtl a\nmap_Kd absent.png\n")
    write_file("damaged.png", encode_texture(RED, BLUE)[:50])
    with pytest.raises(UserError, match=expected_message):
        read_mesh(write_file(name, contents), 1.0)
    assert "Traceback" not in caplog.text


COMPLETE_FILES = {f"{name}.ply": encode_ply(name) for name in PLY_FORMATS} | {
    "binary.stl": encode_stl(b"solid"),
    "ascii.stl": encode_ascii_stl(),
    "part.glb": encode_glb([None]),
    "counted.obj": b"# Faces: 4\n" + encode_obj(uv=None),
}


@pytest.mark.parametrize("name", COMPLETE_FILES)
def test_read_custom_objects_rejects_truncated_file(write_file, name):
    contents = COMPLETE_FILES[name]
    write_file("part.mtl", "newmtl a\n")
    assert len(read_mesh(write_file(name, contents), 1.0).faces) == 4
    for size in range(len(contents) - 4, 0, -len(contents) // 25):
        with pytest.raises(UserError, match=name):
            read_custom_objects([write_file(name, contents[:size])], None, [])


def test_read_mesh_detects_truncated_obj_without_face_count(write_file, caplog):
    text = trimesh.creation.icosphere(1).export(file_type="obj")
    line_end = text.index("\n", (text.index("\nf ") + len(text)) // 2)
    for size in range(line_end - 7, line_end + 1):
        with pytest.raises(UserError, match="truncated"):
            read_mesh(write_file("part.obj", text[:size]), 1.0)
    read_mesh(write_file("part.obj", text[: line_end + 1]), 1.0)
    assert "may be truncated" in caplog.text


def test_read_custom_objects_suggests_millimeters_for_small_part(tmp_path):
    trimesh.creation.cylinder(1.5, 12).export(path := tmp_path / "screw.stl")
    with pytest.raises(UserError, match=r"--units mm \(12.37 mm\)"):
        read_custom_objects([path], None, [])
