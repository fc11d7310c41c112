"""What each component computes in evaluation, as ONNX operations.

A converter takes the graph's builder, the component and its input rows, and returns the output
rows. Rows are (frames, sequences, dim).
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

from nnetbuild.errors import InputError
from nnetbuild.export.onnx_graph import GraphBuilder, Value
from nnetbuild.nnet.components.axes import along_axes
from nnetbuild.nnet.components.normalize import SMALLEST_RMS
from nnetbuild.nnet.components.softmax import SMALLEST_PROBABILITY

Converter = Callable[[GraphBuilder, Any, Value], Value]

_CONVERTERS: dict[str, Converter] = {}  # By the type's name, without "Component".


def convert(op: GraphBuilder, component: Any, rows: Value) -> Value:
    """Return the output of a component that does not pool, or refuse one with no ONNX form."""
    if affine_map := component.affine_map():
        weight, bias = affine_map
        return affine(op, rows, weight, bias)
    kind = component.type_name.removesuffix("Component")
    if kind not in _CONVERTERS:
        raise InputError(f"{component.type_name} has no ONNX form")
    return _CONVERTERS[kind](op, component, rows)


def convert_pooling(
    op: GraphBuilder, component: Any, rows: Value, pooled_sums: Callable[[Value], Value]
) -> Value:
    """Return the output of a component that pools frames.

    `pooled_sums` takes any values for the input's frames, and gives each output frame's sum of
    them, in double precision.
    """
    if component.type_name == "StatisticsExtractionComponent":
        return _statistics_extraction(op, component, rows, pooled_sums)
    return _statistics_pooling(op, component, pooled_sums(rows))


def affine(op: GraphBuilder, rows: Value, weight: Tensor, bias: Tensor | None) -> Value:
    """Return rows @ weight' + bias, for a weight of shape (outputs, inputs)."""
    product = op("MatMul", rows, weight.T)
    return product if bias is None else op("Add", product, bias)


def _converts(*kinds: str) -> Callable[[Converter], Converter]:
    """Register a function as the converter of these types."""

    def register(converter: Converter) -> Converter:
        _CONVERTERS.update(dict.fromkeys(kinds, converter))
        return converter

    return register


def _shape_like(op: GraphBuilder, rows: Value, dim: int) -> Value:
    """Return the shape (frames, sequences, dim), with the frames and sequences of `rows`."""
    return op.join([op("Shape", rows, end=2), op.constant([dim])])


def _as_rows(op: GraphBuilder, volumes: Value, like: Value) -> Value:
    """Reshape (frames * sequences, ...) to rows, with the frames and sequences of `like`."""
    return op("Reshape", volumes, _shape_like(op, like, -1))


@_converts(
    "BackpropTruncation",
    "BatchNorm",
    "ClipGradient",
    "Dropout",
    "FixedBias",
    "FixedScale",
    "GeneralDropout",
    "NaturalGradientPerElementScale",
    "NoOp",
    "PerElementOffset",
    "PerElementScale",
    "ScaleAndOffset",
    "SpecAugmentTimeMask",
)
def _scale_and_offset(op: GraphBuilder, component: Any, rows: Value) -> Value:
    """In evaluation each of these is x * scale + offset, so its outputs for 0 and 1 give both."""
    zeros = torch.zeros(1, 1, component.input_dim, dtype=torch.float64)
    in_double_precision = copy.deepcopy(component).double()
    offset, output_for_one = in_double_precision(torch.cat([zeros, zeros + 1]))[:, 0]
    scale = output_for_one - offset
    if (scale != 1).any():
        rows = op("Mul", rows, scale)
    return op("Add", rows, offset) if offset.any() else rows


@_converts("Constant", "ConstantFunction", "DropoutMask")
def _constant(op: GraphBuilder, component: Any, rows: Value) -> Value:
    value = component(torch.zeros(1, 1, component.input_dim))
    return op("Expand", value, _shape_like(op, rows, 1))


@_converts("RectifiedLinear")
def _relu(op: GraphBuilder, component: Any, rows: Value) -> Value:
    return op("Relu", rows)


@_converts("Sigmoid", "Tanh", "LogSoftmax")
def _operation_of_same_name(op: GraphBuilder, component: Any, rows: Value) -> Value:
    return op(component.type_name.removesuffix("Component"), rows)


@_converts("Softmax")
def _softmax(op: GraphBuilder, component: Any, rows: Value) -> Value:
    return op("Max", op("Softmax", rows), SMALLEST_PROBABILITY)


@_converts("Composite")
def _composite(op: GraphBuilder, component: Any, rows: Value) -> Value:
    for part in component.children():
        rows = convert(op, part, rows)
    return rows


@_converts("Distribute")
def _distribute(op: GraphBuilder, component: Any, rows: Value) -> Value:
    """This is the block at x = 0. The graph has other vertices for the other blocks."""
    return op("Slice", rows, [0], [component.output_dim], [2])


@_converts("Permute")
def _permute(op: GraphBuilder, component: Any, rows: Value) -> Value:
    return op("Gather", rows, component.columns, axis=2)


@_converts("ElementwiseProduct")
def _elementwise_product(op: GraphBuilder, component: Any, rows: Value) -> Value:
    num_blocks = component.input_dim // component.output_dim
    return op.fold("Mul", op.split(rows, [component.output_dim] * num_blocks))


@_converts("SumBlock")
def _sum_block(op: GraphBuilder, component: Any, rows: Value) -> Value:
    blocks = op.reshape_rows(rows, -1, component.output_dim)
    return op.scaled(op("ReduceSum", blocks, [2], keepdims=0), component.options.scale)


@_converts("SumGroup")
def _sum_group(op: GraphBuilder, component: Any, rows: Value) -> Value:
    """Gather groups of equal size, filling up the short ones from an added column of zeros."""
    sizes = np.array(component.options.sizes)[:, None]
    starts = np.cumsum(sizes)[:, None] - sizes
    places = np.arange(sizes.max())
    zero_column = sizes.sum()
    columns = np.where(places < sizes, starts + places, zero_column)
    padded = op("Pad", rows, [0, 0, 0, 0, 0, 1])
    return op("ReduceSum", op("Gather", padded, columns, axis=2), [3], keepdims=0)


@_converts("Pnorm")
def _pnorm(op: GraphBuilder, component: Any, rows: Value) -> Value:
    groups = op.reshape_rows(rows, component.output_dim, -1)
    return op("ReduceL2", groups, [3], keepdims=0)


@_converts("Normalize")
def _normalize(op: GraphBuilder, component: Any, rows: Value) -> Value:
    options = component.options
    block_dim = options.block_dim or options.dim
    blocks = op.reshape_rows(rows, -1, block_dim)
    rms = op.scaled(op("ReduceL2", blocks, [3]), 1 / math.sqrt(block_dim))
    rms = op("Max", rms, SMALLEST_RMS * options.target_rms)
    normalized = op.scaled(op("Div", blocks, rms), options.target_rms)
    log_rms = op("Log", rms)
    columns = [normalized, log_rms] if options.add_log_stddev else [normalized]
    return op.reshape_rows(op.join(columns), -1)


@_converts("RepeatedAffine", "NaturalGradientRepeatedAffine")
def _repeated_affine(op: GraphBuilder, component: Any, rows: Value) -> Value:
    blocks = op.reshape_rows(rows, -1, component.weight.shape[1])
    return op.reshape_rows(affine(op, blocks, component.weight, component.bias), -1)


@_converts("BlockAffine")
def _block_affine(op: GraphBuilder, component: Any, rows: Value) -> Value:
    num_blocks = component.options.num_blocks
    fan_in = component.weight.shape[1]
    weights = component.weight.view(num_blocks, -1, fan_in)
    blocks = op.reshape_rows(rows, num_blocks, fan_in)
    # t is the frame, b the sequence, k the block, i the input and o the output.
    products = op("Einsum", blocks, weights, equation="tbki,koi->tbko")
    return op("Add", op.reshape_rows(products, -1), component.bias)


@_converts("Convolution", "CuDNN3DConvolution")
def _convolution(op: GraphBuilder, component: Any, rows: Value) -> Value:
    options = component.options
    x, y, z = along_axes(options, "input_{}_dim")
    if options.input_vectorization_order == "zyx":
        volumes = op("Reshape", rows, [-1, options.channels, x, y, z])
    else:
        volumes = op("Reshape", rows, [-1, options.channels, x, z, y])
        volumes = op("Transpose", volumes, perm=[0, 1, 2, 4, 3])
    filters = component.weight.view(-1, options.channels, *along_axes(options, "filt_{}_dim"))
    output = op(
        "Conv",
        volumes,
        filters,
        component.bias,
        strides=along_axes(options, "filt_{}_step"),
        pads=options.padding + options.padding,  # Before each axis, and then after each.
    )
    filters_last = op("Transpose", output, perm=[0, 2, 3, 4, 1])
    return _as_rows(op, filters_last, like=rows)


@_converts("Maxpooling")
def _max_pooling(op: GraphBuilder, component: Any, rows: Value) -> Value:
    options = component.options
    volumes = op("Reshape", rows, [-1, 1, *along_axes(options, "input_{}_dim")])
    pooled = op(
        "MaxPool",
        volumes,
        kernel_shape=along_axes(options, "pool_{}_size"),
        strides=along_axes(options, "pool_{}_step"),
    )
    return _as_rows(op, pooled, like=rows)


@_converts("TimeHeightConvolution")
def _time_height_convolution(op: GraphBuilder, component: Any, rows: Value) -> Value:
    """Convolve along the height, with a channel for each time offset and input filter."""
    options = component.options
    row_shape = [len(options.times), options.height_in, options.num_filters_in]
    volumes = op("Reshape", rows, [-1, *row_shape])
    height_last = op("Transpose", volumes, perm=[0, 1, 3, 2])
    padded = op("Pad", height_last, component.padding, 0.0, [3])
    padded_height = options.height_in + sum(component.padding)
    channels = op("Reshape", padded, [0, -1, 1, padded_height])
    filters = component.filters().transpose(2, 3).flatten(1, 2)[:, :, None]
    strides = [1, options.height_subsample_out]
    output = op("Conv", channels, filters, component.bias, strides=strides)
    filters_last = op("Transpose", output, perm=[0, 2, 3, 1])
    return _as_rows(op, filters_last, like=rows)


@_converts("RestrictedAttention")
def _restricted_attention(op: GraphBuilder, component: Any, rows: Value) -> Value:
    """A row holds the inputs at all positions, each with a block for every head."""
    options = component.options
    positions = options.num_left_inputs + 1 + options.num_right_inputs
    block_dims = [options.key_dim, options.value_dim, options.key_dim, positions]
    blocks = op.reshape_rows(rows, positions, options.num_heads, -1)
    blocks = op("Transpose", blocks, perm=[0, 1, 3, 2, 4])  # (..., heads, positions, block).
    keys, values, _, _ = op.split(blocks, block_dims)
    central_blocks = op("Gather", blocks, [options.num_left_inputs], axis=3)
    _, _, query, position_scores = op.split(central_blocks, block_dims)
    key_scores = op("MatMul", query, op("Transpose", keys, perm=[0, 1, 2, 4, 3]))
    weights = op("Softmax", op("Add", op.scaled(key_scores, options.key_scale), position_scores))
    columns = [op("MatMul", weights, values)]
    if options.output_context:
        columns.append(weights)
    return op.reshape_rows(op.join(columns), -1)


@_converts("LstmNonlinearity")
def _lstm(op: GraphBuilder, component: Any, rows: Value) -> Value:
    dims = [component.options.cell_dim] * 5
    if component.options.use_dropout:
        dims += [1, 1, 1]  # A mask for each gate.
    i_part, f_part, c_part, o_part, previous_cell, *masks = op.split(rows, dims)
    input_gate, forget_gate, output_gate = range(3)

    def gated(value: Value, gate: int, activation: Value, peeked_cell: Value) -> Value:
        peephole = op("Mul", peeked_cell, component.weight[gate])
        factors = [op("Sigmoid", op("Add", activation, peephole)), value]
        if masks:
            factors.append(masks[gate])
        return op.fold("Mul", factors)

    added = gated(op("Tanh", c_part), input_gate, i_part, previous_cell)
    kept = gated(previous_cell, forget_gate, f_part, previous_cell)
    cell = op("Add", added, kept)
    output = gated(op("Tanh", cell), output_gate, o_part, cell)
    return op.join([cell, output])


@_converts("GruNonlinearity")
def _gru(op: GraphBuilder, component: Any, rows: Value) -> Value:
    cell_dim, recurrent_dim = component.weight.shape
    dims = [cell_dim, recurrent_dim, cell_dim, cell_dim]
    if recurrent_dim < cell_dim:
        dims.append(recurrent_dim)
    update_gate, reset_gate, h_part, previous_cell, *projection = op.split(rows, dims)
    recurrent_input = projection[0] if projection else previous_cell
    feedback = op("MatMul", op("Mul", reset_gate, recurrent_input), component.weight.T)
    return _gru_output(op, op("Add", h_part, feedback), update_gate, previous_cell)


@_converts("OutputGruNonlinearity")
def _output_gru(op: GraphBuilder, component: Any, rows: Value) -> Value:
    update_gate, h_part, previous_cell = op.split(rows, [component.options.cell_dim] * 3)
    feedback = op("Mul", previous_cell, component.weight)
    return _gru_output(op, op("Add", h_part, feedback), update_gate, previous_cell)


def _gru_output(
    op: GraphBuilder, activation: Value, update_gate: Value, previous_cell: Value
) -> Value:
    """Return h = tanh(activation) beside the new cell, h + update_gate * (previous_cell - h)."""
    h = op("Tanh", activation)
    cell = op("Add", h, op("Mul", update_gate, op("Sub", previous_cell, h)))
    return op.join([h, cell])


def _statistics_extraction(
    op: GraphBuilder, component: Any, rows: Value, pooled_sums: Callable[[Value], Value]
) -> Value:
    ones = op("Expand", 1.0, _shape_like(op, rows, 1))
    squares = op("Mul", rows, rows)
    powers = [ones, rows, squares] if component.options.include_variance else [ones, rows]
    return op("Cast", pooled_sums(op.join(powers)), to=TensorProto.FLOAT)


def _statistics_pooling(op: GraphBuilder, component: Any, totals: Value) -> Value:
    """`totals` holds each window's count and sums, in double precision."""
    options = component.options
    counts, sums = op.split(totals, [1, component.input_dim - 1])
    moments = op("Cast", op("Div", sums, counts), to=TensorProto.FLOAT)
    columns = [moments]
    if options.output_stddevs:
        mean, mean_square = op.split(moments, [component.input_dim // 2] * 2)
        variance = op("Sub", mean_square, op("Mul", mean, mean))
        columns = [mean, op("Sqrt", op("Max", variance, options.variance_floor))]
    log_count = op("Log", op("Cast", counts, to=TensorProto.FLOAT))
    return op.join([log_count] * options.num_log_count_features + columns)
