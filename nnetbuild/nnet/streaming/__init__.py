"""Running a network on frames as they arrive, with no frame of any node computed twice.

`schedule` says which frames each value has, `fusion` finds the layers that run as one call,
`steps` computes a value's new frames, and `evaluator` puts them together.
"""
