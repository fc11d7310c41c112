"""Random networks."""

from hypothesis import strategies as st

from tests.support.networks import layer, splice, wrapped


def _sliding(draw, name, source, shape, for_kaldi):
    """A convolution or a pooling over (x, y, z), and its output's shape."""
    kind = draw(
        st.sampled_from(["Maxpooling", "Convolution", "CuDNN3DConvolution"][: 3 - for_kaldi])
    )
    extent = [draw(st.integers(1, min(size, 3))) for size in shape]
    step = [draw(st.integers(1, 2)) for _ in shape]
    pad = [draw(st.sampled_from([0, 0, 0, 1])) if kind.startswith("Cu") else 0 for _ in shape]
    if kind == "Convolution" and (for_kaldi or draw(st.booleans())):
        extent[2] = shape[2]
    options = []
    for axis, size, f, s, p in zip("xyz", shape, extent, step, pad, strict=True):
        options.append(f"input-{axis}-dim={size}")
        if kind == "Maxpooling":
            options.append(f"pool-{axis}-size={f} pool-{axis}-step={s}")
        elif axis != "z" or not for_kaldi:
            options.append(f"filt-{axis}-dim={f} filt-{axis}-step={s}" + f" pad-{axis}-dim=1" * p)
    x, y, z = (
        1 + (n + 2 * p - f) // s for n, f, s, p in zip(shape, extent, step, pad, strict=True)
    )
    if kind != "Maxpooling":
        filters = draw(st.sampled_from([1, 2, 8]))
        order = draw(st.sampled_from(["zyx", "yzx"]))
        options.append(f"num-filters={filters} input-vectorization-order={order}")
        z *= filters
    return layer(name, kind, " ".join(options), source), (x, y, z)


def _same_shape(draw, name, source, shape):
    dim = shape[0] * shape[1] * shape[2]
    block = draw(st.sampled_from([dim, shape[2], shape[1] * shape[2]]))
    repair = f"dim={dim} self-repair-scale=0.01 self-repair-lower-threshold=0.2137"
    kind, options = draw(
        st.sampled_from(
            [
                ("RectifiedLinear", f"{repair} block-dim={block}"),
                ("Tanh", repair),
                ("Sigmoid", repair),
                ("BatchNorm", f"dim={dim} block-dim={block} epsilon=0.1"),
                ("Normalize", f"dim={dim} block-dim={block if block > 1 else dim}"),
                ("FixedScale", f"dim={dim}"),
                ("NoOp", f"dim={dim}"),
                ("Dropout", f"dim={dim} dropout-proportion=0.2"),
            ]
        )
    )
    source = draw(
        st.sampled_from(
            [
                source,
                source,
                f"Offset({source}, 1)",
                f"Sum({source}, Offset({source}, -2), Const(0.5, {dim}))",
                f"Scale(-0.5, {source})",
            ]
        )
    )
    return layer(name, kind, options, source)


@st.composite
def convolutional_configs(draw, for_kaldi=False):
    height, depth, width = (draw(st.integers(1, most)) for most in (5, 3, 7))
    spacing, first = draw(st.sampled_from([1, 1, 2, 3, -1])), draw(st.integers(-4, 1))
    offsets = [first + index * spacing for index in range(width)]
    offsets[-1] += draw(st.sampled_from([0, 0, 0, 0, 2]))
    body, source, shape = "", splice("input", offsets), (width, height, depth)
    for index in range(draw(st.integers(1, 5))):
        name = f"n{index}"
        if index and draw(st.booleans()):
            body += _same_shape(draw, name, source, shape)
        else:
            text, shape = _sliding(draw, name, source, shape, for_kaldi)
            body += text
        source = name
    dim = shape[0] * shape[1] * shape[2]
    ending = draw(st.sampled_from(["plain", "range", "mixed sum", "pinned"][: 4 - for_kaldi]))
    if ending == "range":
        offset, dim = dim // 2, dim - dim // 2
        body += f"dim-range-node name=r input-node={source} dim-offset={offset} dim={dim}\n"
        source = "r"
    elif ending == "mixed sum":
        body += layer("side", "Affine", f"input-dim={height * depth} output-dim={dim}", "input")
        source = f"Sum({source}, side)"
    elif ending == "pinned":
        source = f"Sum({source}, ReplaceIndex({source}, t, 0))"
    taps = draw(st.sampled_from([[0], [0], [-3, 0, 3], [-7, 0, 2]]))
    taps = [0] if ending == "pinned" else taps
    options = f"input-dim={dim * len(taps)} output-dim=3"
    body += layer("last", "NaturalGradientAffine", options, splice(source, taps))
    return wrapped(height * depth, body, "last")


def descriptors(nodes):
    """Descriptors of one part, over nodes of dimension 2."""
    return st.recursive(
        st.sampled_from(nodes),
        lambda inner: (
            st.builds("Offset({}, {})".format, inner, st.integers(-3, 3))
            | st.builds("Sum({}, {})".format, inner, inner)
            | st.builds("Sum({}, Const({}, 2), {})".format, inner, st.integers(-2, 2), inner)
            | st.builds("Scale({}, {})".format, st.sampled_from([-1, 0.5, 2]), inner)
            | st.builds("ReplaceIndex({}, t, {})".format, inner, st.integers(0, 1))
        ),
        max_leaves=5,
    )
