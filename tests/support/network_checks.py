"""Properties that every network must have."""

import copy

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.networks import inputs_for, network

aten = torch.ops.aten


class OnlyMeta(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        tensors = [t for t in tree_leaves((args, kwargs, result)) if isinstance(t, torch.Tensor)]
        # Unevenly spaced frame numbers are worked out on the host, and copied over once.
        is_upload = operation.overloadpacket in (aten.lift_fresh, aten._to_copy)
        assert all(t.is_meta or (is_upload and t.dtype == torch.int64) for t in tensors), operation
        return result


def assert_runs_on_meta(config):
    net = network(config).to("meta")
    x = inputs_for(net, device="meta", requires_grad=True)
    for training in (True, False):
        with OnlyMeta():
            y = net.train(training)(x)
            (y.sum() + x.sum()).backward()  # Some components read no input.
        assert y.shape == (3, 4, net.outputs["output"])
        assert all(tensor.grad.is_meta for tensor in (x, *net.parameters()))


def assert_sharing_changes_nothing(config, frames, stride, training):
    tuned = network(config).double().train(training)
    plain = copy.deepcopy(tuned)
    plain.optimize = False
    x = inputs_for(tuned, frames, dtype=torch.float64)
    results = []
    for net in (tuned, plain):
        torch.manual_seed(1)
        leaf = x.clone().requires_grad_()
        y = net.compute({"input": leaf}, frame_subsampling_factor=stride)["output"]
        (y * torch.randn_like(y)).sum().backward()
        with torch.no_grad():  # A layer may then overwrite its input.
            again = net.compute({"input": x}, frame_subsampling_factor=stride)["output"]
        results.append([y, again, leaf.grad, [p.grad for p in net.parameters()], net.state_dict()])
    torch.testing.assert_close(*results)
    return tuned
