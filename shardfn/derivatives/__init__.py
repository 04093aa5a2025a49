"""JAX's derivatives, over any tree. They are made of `torch.func`'s transforms, and mix freely with those.

Complex gradients and cotangents follow JAX's convention, and so are the conjugates of torch's.
"""

from shardfn.derivatives.closures import closure_convert, custom_gradient
from shardfn.derivatives.custom import custom_jvp, custom_vjp
from shardfn.derivatives.gradients import grad, linear_transpose, stop_gradient, value_and_grad
from shardfn.derivatives.roots import custom_root

__all__ = [
    "closure_convert",
    "custom_gradient",
    "custom_jvp",
    "custom_root",
    "custom_vjp",
    "grad",
    "linear_transpose",
    "stop_gradient",
    "value_and_grad",
]
