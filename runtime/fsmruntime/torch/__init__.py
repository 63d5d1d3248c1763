"""Token tables on a torch device: states stay in a tensor, and logits are masked in place."""

from fsmruntime.torch.arena import UNCONSTRAINED, CapacityError
from fsmruntime.torch.tables import DeviceTables

__all__ = ["UNCONSTRAINED", "CapacityError", "DeviceTables"]
