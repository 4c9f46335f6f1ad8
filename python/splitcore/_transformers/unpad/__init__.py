"""`splitcore.transformers.unpad`, which makes an encoder skip its padding.

The encoder's stock `forward` runs on one row, which holds the batch's real tokens end to end. This
row is the packed batch. Its mask gives attention the length of each sequence.

`install` finds the modules to change, `forwards` holds what they then run, and `packing` moves
tensors between the padded batch and the packed one.
"""

from splitcore._transformers.unpad.install import unpad

__all__ = ["unpad"]
