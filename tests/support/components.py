"""A network for each example of each registered component."""

from nnetbuild.config.lines import parse_line
from nnetbuild.config.options import parse_options
from nnetbuild.nnet.components.base import COMPONENT_TYPES
from tests.support.networks import inputs_for, layer, network, wrapped

EXAMPLES = [(name, text) for name, cls in COMPONENT_TYPES.items() for text in cls.examples]


IN_KALDI = [example for example in EXAMPLES if not example[0].startswith("CuDNN")]


def declared(name, text):
    cls = COMPONENT_TYPES[name]
    return cls(parse_options(cls.options_type, parse_line(f"c {text}", None).values, None))


def turn_off(net, *names):
    for module in net.modules():
        for name in names:
            if hasattr(getattr(module, "options", None), name):
                setattr(module.options, name, 0.0)


def config_of(name, text):
    component, kind = declared(name, text), name.removesuffix("Component")
    dim = component.input_dim or component.output_dim
    if kind == "StatisticsPooling":  # It reads counts and sums, and nothing else.
        sums = layer("sums", "StatisticsExtraction", f"input-dim={dim // 2}", "input")
        return wrapped(dim // 2, sums + layer("c", kind, text, "sums"), "c")
    return wrapped(dim, layer("c", kind, text, "input"), "c")


def used(name, text):
    """A network of the component alone, with real statistics."""
    net = network(config_of(name, text))
    net(2 * inputs_for(net, 50) + 1)
    return net
