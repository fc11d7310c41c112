"""Each component's evaluation in ONNX. All values are (frames, sequences, dim)."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

from nnetbuild.errors import InputError
from nnetbuild.export.builder import Builder, Value
from nnetbuild.nnet.components.axes import along_axes
from nnetbuild.nnet.components.normalize import SMALLEST_RMS

Convert = Callable[[Builder, Any, Value], Value]

_CONVERTERS: dict[str, Convert] = {}


def convert(op: Builder, component: Any, rows: Value) -> Value:
    if parameters := component.affine_map():
        return affine(op, rows, *parameters)
    kind = component.type_name.removesuffix("Component")
    if kind not in _CONVERTERS:
        raise InputError(f"{component.type_name} has no ONNX form")
    return _CONVERTERS[kind](op, component, rows)


def affine(op: Builder, rows: Value, weight: Tensor, bias: Tensor | None) -> Value:
    product = op("MatMul", rows, weight.T)
    return product if bias is None else op("Add", product, bias)


def _converts(*kinds: str) -> Callable[[Convert], Convert]:
    def register(function: Convert) -> Convert:
        _CONVERTERS.update(dict.fromkeys(kinds, function))
        return function

    return register


@_converts(
    *("BackpropTruncation", "BatchNorm", "ClipGradient", "Dropout", "FixedBias", "FixedScale"),
    *("GeneralDropout", "NaturalGradientPerElementScale", "NoOp", "PerElementOffset"),
    *("PerElementScale", "ScaleAndOffset", "SpecAugmentTimeMask"),
)
def _scale_and_offset(op: Builder, component: Any, rows: Value) -> Value:
    """In evaluation each is x * scale + offset, so its outputs for 0 and 1 say all."""
    probes = torch.tensor([0, 1.0]).double().view(2, 1, 1).repeat(1, 1, component.input_dim)
    offset, at_one = copy.deepcopy(component).double()(probes)[:, 0]
    if (at_one - offset != 1).any():
        rows = op("Mul", rows, at_one - offset)
    return op("Add", rows, offset) if offset.any() else rows


@_converts("Constant", "ConstantFunction", "DropoutMask")
def _constant(op: Builder, component: Any, rows: Value) -> Value:
    value = component(torch.zeros(1, 1, component.input_dim))
    return op("Expand", value, op.join([op("Shape", rows, end=2), op.constant([1])]))


@_converts("RectifiedLinear", "Sigmoid", "Tanh", "Softmax", "LogSoftmax")
def _nonlinearity(op: Builder, component: Any, rows: Value) -> Value:
    kind = component.type_name.removesuffix("Component")
    result = op("Relu" if kind == "RectifiedLinear" else kind, rows)
    return op("Max", result, 1e-20) if kind == "Softmax" else result


@_converts("Composite")
def _composite(op: Builder, component: Any, rows: Value) -> Value:
    for part in component.children():
        rows = convert(op, part, rows)
    return rows


@_converts("Distribute")
def _distribute(op: Builder, component: Any, rows: Value) -> Value:
    return op("Slice", rows, [0], [component.output_dim], [2])


@_converts("Permute")
def _permute(op: Builder, component: Any, rows: Value) -> Value:
    return op("Gather", rows, component.columns, axis=2)


@_converts("ElementwiseProduct")
def _product(op: Builder, component: Any, rows: Value) -> Value:
    dim = component.output_dim
    return op.fold("Mul", op.split(rows, [dim] * (component.input_dim // dim)))


@_converts("SumBlock")
def _sum_block(op: Builder, component: Any, rows: Value) -> Value:
    total = op("ReduceSum", op.reshaped(rows, -1, component.output_dim), [2], keepdims=0)
    return op.scaled(total, component.options.scale)


@_converts("SumGroup")
def _sum_group(op: Builder, component: Any, rows: Value) -> Value:
    sizes = np.array(component.options.sizes)[:, None]
    places = np.arange(sizes.max())
    # Short groups are filled up from a last column of zeros.
    columns = np.where(places < sizes, np.cumsum(sizes)[:, None] - sizes + places, sizes.sum())
    padded = op("Pad", rows, [0, 0, 0, 0, 0, 1])
    return op("ReduceSum", op("Gather", padded, columns, axis=2), [3], keepdims=0)


@_converts("Pnorm")
def _pnorm(op: Builder, component: Any, rows: Value) -> Value:
    return op("ReduceL2", op.reshaped(rows, component.output_dim, -1), [3], keepdims=0)


@_converts("Normalize")
def _normalize(op: Builder, component: Any, rows: Value) -> Value:
    options = component.options
    size = options.block_dim or options.dim
    blocks = op.reshaped(rows, -1, size)
    rms = op.scaled(op("ReduceL2", blocks, [3]), 1 / math.sqrt(size))
    rms = op("Max", rms, SMALLEST_RMS * options.target_rms)
    parts = [op.scaled(op("Div", blocks, rms), options.target_rms)]
    return op.reshaped(op.join(parts + [op("Log", rms)] * options.add_log_stddev), -1)


@_converts("RepeatedAffine", "NaturalGradientRepeatedAffine")
def _repeated(op: Builder, component: Any, rows: Value) -> Value:
    blocks = op.reshaped(rows, -1, component.weight.shape[1])
    return op.reshaped(affine(op, blocks, component.weight, component.bias), -1)


@_converts("BlockAffine")
def _blocks(op: Builder, component: Any, rows: Value) -> Value:
    count, fan_in = component.options.num_blocks, component.weight.shape[1]
    weights = component.weight.view(count, -1, fan_in)
    products = op("Einsum", op.reshaped(rows, count, fan_in), weights, equation="tbki,koi->tbko")
    return op("Add", op.reshaped(products, -1), component.bias)


def _as_rows(op: Builder, volume: Value, like: Value) -> Value:
    return op("Reshape", volume, op.join([op("Shape", like, end=2), op.constant([-1])]))


@_converts("Convolution", "CuDNN3DConvolution")
def _convolution(op: Builder, component: Any, rows: Value) -> Value:
    options = component.options
    (x, y, z), extent, step = (
        along_axes(options, name) for name in ("input_{}_dim", "filt_{}_dim", "filt_{}_step")
    )
    if options.input_vectorization_order == "zyx":
        volume = op("Reshape", rows, [-1, options.channels, x, y, z])
    else:
        volume = op("Reshape", rows, [-1, options.channels, x, z, y])
        volume = op("Transpose", volume, perm=[0, 1, 2, 4, 3])
    filters = component.weight.view(-1, options.channels, *extent)
    output = op("Conv", volume, filters, component.bias, strides=step, pads=options.padding * 2)
    return _as_rows(op, op("Transpose", output, perm=[0, 2, 3, 4, 1]), rows)


@_converts("Maxpooling")
def _max_pooling(op: Builder, component: Any, rows: Value) -> Value:
    size, extent, step = (
        along_axes(component.options, name)
        for name in ("input_{}_dim", "pool_{}_size", "pool_{}_step")
    )
    volume = op("Reshape", rows, [-1, 1, *size])
    return _as_rows(op, op("MaxPool", volume, kernel_shape=extent, strides=step), rows)


@_converts("TimeHeightConvolution")
def _time_height(op: Builder, component: Any, rows: Value) -> Value:
    options = component.options
    volume = op(
        "Reshape", rows, [-1, len(options.times), options.height_in, options.num_filters_in]
    )
    planes = op("Pad", op("Transpose", volume, perm=[0, 1, 3, 2]), component.padding, 0.0, [3])
    channels = op("Reshape", planes, [0, -1, 1, options.height_in + sum(component.padding)])
    filters = component.filters().transpose(2, 3).flatten(1, 2)[:, :, None]
    output = op(
        "Conv", channels, filters, component.bias, strides=[1, options.height_subsample_out]
    )
    return _as_rows(op, op("Transpose", output, perm=[0, 2, 3, 1]), rows)


@_converts("RestrictedAttention")
def _attention(op: Builder, component: Any, rows: Value) -> Value:
    options = component.options
    positions = options.num_left_inputs + 1 + options.num_right_inputs
    widths = [options.key_dim, options.value_dim, options.key_dim, positions]
    heads = op.reshaped(rows, positions, options.num_heads, -1)
    heads = op("Transpose", heads, perm=[0, 1, 3, 2, 4])
    keys, values, *_ = op.split(heads, widths)
    *_, query, by_position = op.split(
        op("Gather", heads, [options.num_left_inputs], axis=3), widths
    )
    scores = op("MatMul", query, op("Transpose", keys, perm=[0, 1, 2, 4, 3]))
    weights = op("Softmax", op("Add", op.scaled(scores, options.key_scale), by_position))
    parts = [op("MatMul", weights, values)] + [weights] * options.output_context
    return op.reshaped(op.join(parts), -1)


@_converts("LstmNonlinearity")
def _lstm(op: Builder, component: Any, rows: Value) -> Value:
    options, (w_i, w_f, w_o) = component.options, component.weight
    i, f, g, o, previous, *masks = op.split(
        rows, [options.cell_dim] * 5 + [1] * 3 * options.use_dropout
    )

    def gated(number: int, gate: Value, cell: Value, peephole: Tensor, value: Value) -> Value:
        opening = op("Sigmoid", op("Add", gate, op("Mul", cell, peephole)))
        return op.fold("Mul", [opening, value, *masks[number : number + 1]])

    cell = op(
        "Add", gated(0, i, previous, w_i, op("Tanh", g)), gated(1, f, previous, w_f, previous)
    )
    return op.join([cell, gated(2, o, cell, w_o, op("Tanh", cell))])


def _gru_output(op: Builder, activation: Sequence[Value], z: Value, previous: Value) -> Value:
    h = op("Tanh", op("Add", *activation))
    return op.join([h, op("Add", h, op("Mul", z, op("Sub", previous, h)))])


@_converts("GruNonlinearity")
def _gru(op: Builder, component: Any, rows: Value) -> Value:
    cells, recurrent = component.weight.shape
    parts = op.split(rows, [cells, recurrent, cells, cells] + [recurrent] * (recurrent < cells))
    z, r, h_part, previous = parts[:4]
    product = op("MatMul", op("Mul", r, parts[-1]), component.weight.T)
    return _gru_output(op, [h_part, product], z, previous)


@_converts("OutputGruNonlinearity")
def _output_gru(op: Builder, component: Any, rows: Value) -> Value:
    z, h_part, previous = op.split(rows, [component.options.cell_dim] * 3)
    return _gru_output(op, [h_part, op("Mul", previous, component.weight)], z, previous)


def convert_pooling(
    op: Builder, component: Any, rows: Value, sum_ranges: Callable[[Value], Value]
) -> Value:
    """`sum_ranges` gives each output frame's sum of some rows, in double precision."""
    options, single = component.options, TensorProto.FLOAT
    if component.type_name == "StatisticsExtractionComponent":
        ones = op("Expand", 1.0, op.join([op("Shape", rows, end=2), op.constant([1])]))
        squares = [op("Mul", rows, rows)] * options.include_variance
        return op("Cast", sum_ranges(op.join([ones, rows, *squares])), to=single)
    counts, sums = op.split(sum_ranges(rows), [1, component.input_dim - 1])
    columns = [op("Cast", op("Div", sums, counts), to=single)]
    if options.output_stddevs:
        mean, power = op.split(columns[0], [component.input_dim // 2] * 2)
        variance = op("Max", op("Sub", power, op("Mul", mean, mean)), options.variance_floor)
        columns = [mean, op("Sqrt", variance)]
    return op.join(
        [op("Log", op("Cast", counts, to=single))] * options.num_log_count_features + columns
    )
