"""The ONNX rules of JAX's primitives: ONNX Runtime must compute what XLA computes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from posejax.export.onnx.interpreter import UnsupportedPrimitiveError
from posejax.export.onnx.model import convert_function, load_function
from posejax.ops.noise import sample_uniform

RNG = np.random.default_rng(0)
INPUTS = {
    "x": RNG.normal(size=(4, 5, 6)).astype(np.float32),
    "indices": np.int32([[0, 3, -1], [7, -9, 2], [2, 2, 1], [4, 5, 0]]),  # Some are repeated or out of bounds.
    "special": np.float32([0.5, np.nan, -np.inf, 3e9, 1.5, -2.5, 0.5, 1e-9, -3e9, np.inf]),
    "words": np.int32([0, 1, -1, 7, -7, 2**31 - 1, -(2**31), 123456789]),
}


def convolve_groups(x):
    kernel, layouts = x.reshape(3, 2, 2, 10), ("NHWC", "HWIO", "NHWC")
    image = x.reshape(1, 5, 6, 4)
    return lax.conv_general_dilated(image, kernel, (2, 1), [(1, 2), (0, 1)], None, (1, 2), layouts, 2)


def count_halvings(value):
    return lax.while_loop(lambda carry: carry[0] > 0.1, lambda carry: (carry[0] / 2, carry[1] + 1), (value, 0))


def accumulate_rows(x):
    def add_row(carry, row):
        total = lax.fori_loop(0, 3, lambda i, total: total + i * row * x[0], carry[0])
        return (total, 1.0), (total.sum(), x[1])

    return lax.scan(add_row, (jnp.zeros((5, 6)), 0.0), x)


CASES = {
    "arithmetic": lambda x, **_: (x**3, x**-2, x**0, lax.rsqrt(abs(x)), abs(x) ** x, jnp.polyval(x[0, 0], abs(x))),
    "activations": lambda x, **_: (jax.nn.sigmoid(20 * x), jnp.tanh(x), jax.nn.relu(x), jax.nn.softmax(x), lax.erf(x)),
    "special_values": lambda special, **_: (
        *(function(special) for function in (jnp.isfinite, jnp.isnan, jnp.log1p, jnp.round, jnp.nan_to_num)),
        (jnp.maximum(special, 0), jnp.minimum(0, special), lax.clamp(-1.0, special, 1.0)),
    ),
    "casts": lambda special, words, x, **_: (
        (special.astype(jnp.uint16), special[:3].astype(int), special.astype(bool), words.astype(jnp.uint8) * 3),
        x.astype(jnp.float16) + 1,
    ),
    "integers": lambda words, **_: (words // 3, words % 5, lax.rem(words, 4), words * 40503, jnp.sign(words)),
    "bits": lambda words, **_: (words >> 3, words << 5, lax.shift_right_logical(words, 9), ~words & 255 | words ^ 9),
    "hash": lambda indices, **_: sample_uniform(jax.random.key(5), (9, 11), indices[0, 1]),
    "select": lambda x, indices, **_: (jnp.where(x > 0, x > 1, x < -1), lax.select_n(indices[2, 0], *x)),
    "layout": lambda x, **_: (
        (x[::-1, 1::2, ::-1].T, jnp.stack(jnp.unstack(x, axis=1), 2), jnp.split(x, [1, 1, 4], 2), jnp.tile(x, (2, 1))),
        (lax.pad(x, 2.0, [(1, 0, 0), (-1, 2, 0), (0, -2, 0)]), jnp.concatenate([x, x[:0], jnp.ones((1, 5, 6))])),
    ),
    "broadcast": lambda x, **_: (
        jnp.broadcast_to(x[0, 0], (2, 3, 6)).T.sum(axis=1),
        jnp.full((2, 3), x[0, 0, 0]).T + lax.broadcasted_iota(float, (3, 2), 1),
    ),
    "reductions": lambda x, **_: (x.sum((0, 2)), x.max(1), x[:1].min(0), (x > 1).any(0), (x < 1).all(2), x.cumsum(1)),
    "argmax": lambda special, indices, **_: (special.argmax(), special.argmin(), (indices > 1).argmax(axis=1)),
    "sort": lambda x, indices, special, **_: (
        (jnp.sort(x, axis=1), jnp.argsort(indices > 1, axis=0), jnp.sort(special[:-1])),
        (
            lax.top_k(jnp.floor(x), 4),
            [jnp.searchsorted(jnp.sort(special[:6]), special, side) for side in ("left", "right")],
        ),
    ),
    "products": lambda x, **_: (jnp.einsum("abc,dbc->cda", x, x), x[0] @ x[1, 0], convolve_groups(x)),
    "gather": lambda x, indices, **_: (
        (x[indices], x[:, indices], x[indices, :, indices[::-1]], x[1:3, indices, 2:], x.ravel()[indices]),
        (x.at[:, indices].get(mode="fill"), jnp.take_along_axis(x[..., 0], indices, axis=1)),
    ),
    "dynamic_slice": lambda x, indices, **_: (
        lax.dynamic_slice(x, indices[1], (2, 5, 3)),
        jax.vmap(lambda matrix, start: lax.dynamic_slice(matrix, start[:2], (2, 3)), (1, 0), 2)(x[:, :4], indices),
    ),
    "scatter": lambda x, indices, **_: (
        (x.at[indices].add(1.0), x.at[:, indices[1]].set(x[:, :3]), x.at[1:3, 2].subtract(x[0, :2])),
        (x.at[indices, 1].min(0.0, mode="clip"), jax.vmap(lambda row, i: row.at[i].max(i / 2))(x[:, 0], indices)),
    ),
    "scan": lambda x, **_: accumulate_rows(x),
    "while": lambda x, **_: (count_halvings(x[0, 0, 0]), count_halvings(0.0), jax.vmap(count_halvings)(x[0, 0])),
}


def run_onnx(function):
    model = convert_function(function, INPUTS)
    onnx.checker.check_model(model, full_check=True)
    return load_function(model.SerializeToString())(INPUTS)


def compute_case_outputs(name, *arguments):
    leaves = jax.tree.leaves(CASES[name](**dict(zip(INPUTS, arguments))))
    return {f"output_{index}": leaf for index, leaf in enumerate(leaves)}


@pytest.mark.parametrize("name", CASES)
def test_convert_function_matches_xla(name, fast_compilation, full_precision):
    function = jax.jit(partial(compute_case_outputs, name))
    outputs = run_onnx(function)
    for key, expected in jax.device_get(function(*INPUTS.values())).items():
        if expected.dtype.kind == "f":
            atol = 1e-6 if name in ("arithmetic", "products", "reductions", "scan") else 0  # Their sums cancel.
            np.testing.assert_allclose(outputs[key], expected, rtol=1e-5, atol=atol, strict=True, err_msg=key)
        else:
            np.testing.assert_array_equal(outputs[key], expected, strict=True, err_msg=key)


def test_convert_function_selects_default_platform_branch():
    outputs = run_onnx(lambda x, *_: {"y": lax.platform_dependent(x, cpu=jnp.sin, default=jnp.negative)})
    np.testing.assert_array_equal(outputs["y"], -INPUTS["x"])


def test_convert_function_omits_unused_and_repeated_nodes():
    model = convert_function(lambda x, *_: {"y": (jnp.cos(x + 1), jnp.sin(x) * jnp.sin(x))[1]}, INPUTS)
    assert [node.op_type for node in model.graph.node] == ["Sin", "Mul", "Identity"] and not model.graph.initializer


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lax.lgamma, "lgamma"),
        (lax.round, "AWAY_FROM_ZERO"),
        (lambda x: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x), "cond"),
        (lambda x: lax.scan(lambda carry, row: (carry + row, None), x[0], x, reverse=True)[0], "reverse"),
        (lambda x: lax.pad(x, 0.0, [(0, 0, 1)] * 3), "interior"),
        (lambda x: lax.sort((x, -x), num_keys=2)[1], "num_keys"),
        (lambda x: lax.conv_transpose(x, x.reshape(2, 6, 10), (2,), "SAME"), "lhs_dilation"),
    ],
)
def test_convert_function_names_unsupported_primitive(function, message):
    with pytest.raises(UnsupportedPrimitiveError, match=message):
        convert_function(lambda x, *_: {"y": function(x)}, INPUTS)
