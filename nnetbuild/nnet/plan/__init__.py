"""Internal. Which frames to compute for a request, and computing them.

`lowering` turns a graph into instructions, once. For each request, `demand` finds the frames that
are needed, and `plan` binds the instructions to them. Each becomes an `operation`, or a member of
a `fused_layer`, a `recurrence` or an `lstm_cycle`.

These names mean the same throughout:

    needed  By vertex, the frames that the requested outputs depend on.
    values  By name, the tensors computed so far. Each is (frames, sequences, dim).
    held    By name, the frames that each of those tensors has.
    like    A time-major tensor whose number of sequences, type and device new tensors take.
"""

from nnetbuild.released import forwarder

__getattr__ = forwarder(__name__)  # Released pickles name this package as a module.
