"""Random networks with recurrences and optional inputs."""

from hypothesis import strategies as st

from tests.support.networks import layer, wrapped

OFFSETS = st.integers(-3, 3)


def forwarding(nodes):
    """Descriptors that give one frame of one node."""
    return st.recursive(
        st.sampled_from(nodes),
        lambda inner: (
            st.builds("Offset({}, {})".format, inner, OFFSETS)
            | st.builds("Round({}, {})".format, inner, st.integers(2, 3))
        ),
        max_leaves=3,
    )


@st.composite
def temporal_configs(draw):
    """Layers of dimension 2. Each reads earlier ones in any way, and perhaps itself."""
    body, nodes = "", ["input"]
    for index in range(draw(st.integers(1, 3))):
        name, one = f"n{index}", forwarding(nodes)
        parts = [
            draw(forwarding(nodes[-1:])),
            draw(
                st.builds("IfDefined({})".format, one)
                | st.builds("Failover({}, {})".format, one, one)
                | st.builds("Offset(Switch({}, {}), {})".format, one, one, OFFSETS)
                | st.builds("Sum({}, IfDefined(Sum({}, {})))".format, one, one, one)
            ),
        ]
        delays = draw(st.sampled_from([[], [-1], [-3], [2], [-1, -2]]))
        parts += [f"IfDefined(Offset({name}, {delay}))" for delay in delays]
        options = f"input-dim={2 * len(parts)} output-dim=3"
        body += layer(
            f"{name}.affine", "NaturalGradientAffine", options, f"Append({', '.join(parts)})"
        )
        body += layer(f"{name}.tanh", "Tanh", "dim=3", f"{name}.affine")
        body += f"dim-range-node name={name} input-node={name}.tanh dim-offset=1 dim=2\n"
        nodes.append(name)
    return wrapped(2, body, nodes[-1])
