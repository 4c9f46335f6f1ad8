"""Puts attention, masks and `Cache` into the graphs of `torch.compile` and `torch.export`.

Each attention call becomes one operator, which runs the same code as an uncompiled call.
"""
