"""Giving a tensor other data while it stays the object that modules and optimisers hold."""

from torch import Tensor, nn

from shardfn._dtensor_core.host import swaps
from shardfn._dtensor_core.tensor.cell import Sharded, sharded_class


def take_over(old: Tensor, values: Tensor) -> None:
    """Give a leaf these values as its data. The views of a plain one keep what it held before."""
    is_parameter = isinstance(old, nn.Parameter)
    new = nn.Parameter(values, old.requires_grad) if is_parameter else values.detach().requires_grad_(old.requires_grad)
    vars(new).update({name: item for name, item in vars(old).items() if name not in vars(new)})
    if isinstance(old, Sharded):
        old.data = new
        return
    if isinstance(new, Sharded):
        new.__class__ = sharded_class(type(old))
    if old.grad_dtype != old.dtype:
        new.grad_dtype = old.grad_dtype
    swaps.swap_contents(old, new)
