"""An ONNX graph builder with static shapes. It merges equal nodes and omits unused ones."""

import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

Shape = Sequence[int]


@dataclass(frozen=True)
class Tensor:
    """A value that is computed at run time. `shape` may differ from that of `name`: reshaping is deferred until use."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Value = Tensor | np.ndarray


def _get_referenced_names(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner_node in attribute.g.node:
            yield from _get_referenced_names(inner_node)


def _create_value_info(name: str, value: Value) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


class Graph:
    """The nodes of a model, or of a loop body that can read the values of `parent`."""

    def __init__(self, parent: "Graph | None" = None) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._is_root = parent is None
        self._counter: Iterator[int] = parent._counter if parent else itertools.count()
        self._shapes: dict[str, tuple[int, ...]] = parent._shapes if parent else {}
        self._owners: dict[str, Graph] = parent._owners if parent else {}
        self._initializers: dict[Any, onnx.TensorProto] = parent._initializers if parent else {}
        self._outputs_by_node: ChainMap[Any, list[Tensor]] = (
            parent._outputs_by_node.new_child() if parent else ChainMap()
        )

    def create_tensor(self, shape: Shape, dtype: Any, name: str = "") -> Tensor:
        """Return a tensor for an input or an output. By default, it has a new name."""
        tensor = Tensor(name or f"_{next(self._counter):x}", tuple(map(int, shape)), np.dtype(dtype))
        self._shapes[tensor.name], self._owners[tensor.name] = tensor.shape, self
        return tensor

    def _get_name(self, value: Value) -> str:
        if isinstance(value, Tensor):
            # A loop body reads an outer tensor through a Reshape in the outer graph. ONNX Runtime logs a warning if
            # it reads both the input and the output of a Slice or a Cast.
            if (owner := self._owners[value.name]) is self and self._shapes[value.name] == value.shape:
                return value.name
            source = Tensor(value.name, self._shapes[value.name], value.dtype)
            return owner.add_node("Reshape", [source, np.array(value.shape, np.int64)], value.shape).name
        if (key := (value.dtype, value.shape, value.tobytes())) not in self._initializers:
            self._initializers[key] = numpy_helper.from_array(value, self.create_tensor((), value.dtype).name)
        return self._initializers[key].name

    def add_multi_output_node(
        self, operator: str, inputs: Sequence[Value], output_types: Sequence[tuple[Shape, Any]], **attributes: Any
    ) -> list[Tensor]:
        """Add a node with one output for each shape and dtype in `output_types`."""
        names = list(map(self._get_name, inputs))
        key = next(self._counter) if operator == "Loop" else (operator, *names, repr(attributes))
        if key not in self._outputs_by_node:
            outputs = self._outputs_by_node[key] = [self.create_tensor(*output_type) for output_type in output_types]
            self._nodes.append(helper.make_node(operator, names, [output.name for output in outputs], **attributes))
        return self._outputs_by_node[key]

    def add_node(
        self, operator: str, inputs: Sequence[Value], shape: Shape, dtype: Any = None, **attributes: Any
    ) -> Tensor:
        """Add a node with one output of `shape`. By default, it has the dtype of the first input."""
        output_type = shape, inputs[0].dtype if dtype is None else dtype
        return self.add_multi_output_node(operator, inputs, [output_type], **attributes)[0]

    def add_elementwise(self, operator: str, *inputs: Value, dtype: Any = None, **attributes: Any) -> Value:
        """Add a node that broadcasts its `inputs`. If only scalars are broadcast, reshaping remains deferred."""
        node_shape = shape = np.broadcast_shapes(*(x.shape for x in inputs))
        if all(x.size in (1, math.prod(shape)) for x in inputs):
            stored_shapes = (
                self._shapes[x.name] for x in inputs if isinstance(x, Tensor) and x.size == math.prod(shape)
            )
            node_shape = next(stored_shapes, shape)
            inputs = tuple(self.reshape(x, node_shape if x.size == math.prod(shape) else ()) for x in inputs)
        return self.reshape(self.add_node(operator, inputs, node_shape, dtype, **attributes), shape)

    def reshape(self, x: Value, shape: Shape) -> Value:
        """Return `x` with `shape`, which has no -1."""
        return Tensor(x.name, tuple(map(int, shape)), x.dtype) if isinstance(x, Tensor) else x.reshape(shape)

    def broadcast(self, x: Value, shape: Shape) -> Value:
        """Return `x` broadcast to `shape`."""
        if x.size == math.prod(shape):
            return self.reshape(x, shape)
        return self.add_node("Expand", [x, np.array(shape, np.int64)], shape)

    def transpose(self, x: Value, axes: Sequence[int]) -> Value:
        """Return `x` with its axes in the order of `axes`."""
        shape, long_axes = [x.shape[axis] for axis in axes], [axis for axis in axes if x.shape[axis] > 1]
        if long_axes == sorted(long_axes):
            return self.reshape(x, shape)
        if isinstance(x, np.ndarray):
            return x.transpose(axes)
        return self.add_node("Transpose", [x], shape, perm=list(map(int, axes)))

    def cast(self, x: Value, dtype: Any) -> Value:
        """Return `x` converted to `dtype`. A constant with many elements is stored in the smaller type."""
        if x.dtype == (dtype := np.dtype(dtype)):
            return x
        if isinstance(x, np.ndarray) and (x.size <= 64 or dtype.itemsize <= x.itemsize):
            return x.astype(dtype)
        return self.add_elementwise("Cast", x, dtype=dtype, to=helper.np_dtype_to_tensor_dtype(dtype))

    def slice(self, x: Value, starts: Shape, limits: Shape, strides: Shape | None = None) -> Value:
        """Return `x[start:limit:stride]` along every axis."""
        bounds = np.array([starts, limits, range(len(x.shape)), strides or [1] * len(x.shape)], np.int64)
        slices = tuple(map(slice, *bounds[[0, 1, 3]]))
        if isinstance(x, np.ndarray):
            return np.asarray(x[slices])
        shape = np.broadcast_to(0, x.shape)[slices].shape
        return x if shape == x.shape and (bounds[3] > 0).all() else self.add_node("Slice", [x, *bounds], shape)

    def take(self, x: Value, indices: Value, axis: int = 0) -> Value:
        """Return `np.take(x, indices, axis)`. `indices` must be in bounds."""
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        if x.size == x.shape[axis] and math.prod(shape) > 1:  # Gather calls memcpy for every element.
            vectors = [self.reshape(value, [value.size]) for value in (x, indices)]
            return self.reshape(self.add_node("GatherElements", vectors, vectors[1].shape), shape)
        return self.add_node("Gather", [x, indices], shape, axis=axis)

    def concatenate(self, values: Sequence[Value], axis: int) -> Value:
        """Return `values` joined along `axis`."""
        values = [x for x in values if x.shape[axis]]
        shape = (*values[0].shape[:axis], sum(x.shape[axis] for x in values), *values[0].shape[axis + 1 :])
        return values[0] if len(values) == 1 else self.add_node("Concat", values, shape, axis=int(axis))

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        """Return `np.where(condition, if_true, if_false)`."""
        dtype = if_true.dtype  # ONNX Runtime's Where supports few types.
        wide_dtype = np.float32 if dtype.kind == "f" else np.int64 if dtype == np.int64 else np.int32
        branches = [self.cast(x, wide_dtype) for x in (if_true, if_false)]
        return self.cast(self.add_elementwise("Where", condition, *branches, dtype=wide_dtype), dtype)

    def add_loop(
        self,
        max_count: int,
        condition: Value,
        carries: Sequence[Value],
        build_body: Callable[["Graph", Tensor, list[Tensor]], Sequence[Value]],
    ) -> list[Tensor]:
        """Add a loop of at most `max_count` iterations, and return its final carries and its stacked outputs.

        `build_body(graph, index, carries)` returns the next condition, the next carries and the outputs to stack.
        """
        body = Graph(self)
        inputs = [body.create_tensor(x.shape, x.dtype) for x in (np.int64(0), condition, *carries)]
        results = build_body(body, inputs[0], inputs[2:])
        graph = body.build(inputs, {body.create_tensor(x.shape, x.dtype).name: x for x in results})
        output_types = [(x.shape, x.dtype) for x in carries]
        output_types += [((max_count, *x.shape), x.dtype) for x in results[1 + len(carries) :]]
        loop_inputs = [np.array(max_count, np.int64), condition, *carries]
        return self.add_multi_output_node("Loop", loop_inputs, output_types, body=graph)

    def build(self, inputs: Sequence[Tensor], outputs: Mapping[str, Value]) -> onnx.GraphProto:
        """Return the nodes that `outputs` depend on. The root graph also gets the constants of its loop bodies."""
        for name, value in outputs.items():
            self._nodes.append(helper.make_node("Identity", [self._get_name(value)], [name]))
        used_names, nodes = set(outputs), []
        for node in reversed(self._nodes):
            if not used_names.isdisjoint(node.output):
                used_names.update(_get_referenced_names(node))
                nodes.append(node)
        return helper.make_graph(
            nodes[::-1],
            f"graph_{next(self._counter)}",
            [_create_value_info(x.name, x) for x in inputs],
            list(itertools.starmap(_create_value_info, outputs.items())),
            [x for x in self._initializers.values() if self._is_root and x.name in used_names],
        )
