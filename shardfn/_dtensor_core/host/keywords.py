"""JAX's keywords for the parameters that have other names here."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def jax_keywords(**ours: str) -> Callable[[Function], Function]:
    """Lets a function also take each of these keywords, for the parameter that it names."""

    def decorate(fn: Function) -> Function:
        @functools.wraps(fn)
        def renamed(*args: Any, **kwargs: Any) -> Any:
            for name in kwargs.keys() & ours.keys():
                if ours[name] in kwargs:
                    raise TypeError(f"{fn.__name__}() got both {name!r} and {ours[name]!r}, which are one argument")
                kwargs[ours[name]] = kwargs.pop(name)
            return fn(*args, **kwargs)

        return cast(Function, renamed)

    return decorate
