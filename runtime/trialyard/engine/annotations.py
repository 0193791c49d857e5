"""Keeps the annotations of functions and classes that are pickled by value, under Python 3.14 and later.

There an annotation is evaluated only when it is asked for, so it may name something that is never imported.
cloudpickle fails on a function that has such a one, and drops all those of a class, which libraries that
read configs from dataclasses need. Here each is evaluated, and one that cannot be is sent as its text.
"""

import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

if sys.version_info < (3, 14):

    def reduce_with_annotations(value: Any, reduce: Callable[[Any], Any]) -> Any:
        return reduce(value)

else:
    from annotationlib import Format, ForwardRef, get_annotations

    def reduce_with_annotations(value: Any, reduce: Callable[[Any], Any]) -> Any:
        """`reduce` is cloudpickle's `reducer_override`, which gives `NotImplemented` for what it leaves to
        pickle, such as a function or a class that goes by its name.
        """
        if type(value) is FunctionType:
            return _reduce_function(value, reduce)
        if type(value) is ForwardRef and getattr(value, "__globals__", None):
            return _reduce_reference(value)
        reduced = reduce(value)
        if isinstance(value, type) and reduced is not NotImplemented and vars(value).get("__annotate_func__"):
            attributes, _ = reduced[2]
            attributes["__annotations__"] = get_annotations(value, format=Format.FORWARDREF)
        return reduced

    def _reduce_function(function: FunctionType, reduce: Callable[[Any], Any]) -> Any:
        try:
            return reduce(function)
        except Exception:
            if not (annotate := function.__annotate__):
                raise
        function.__annotations__ = get_annotations(function, format=Format.FORWARDREF)
        try:
            return reduce(function)
        finally:
            function.__annotate__ = annotate  # This also discards the annotations that were set above.

    def _reduce_reference(reference: Any) -> Any:
        """A `ForwardRef` holds all the globals of its module, which must not be pickled with it."""
        make = functools.partial(ForwardRef, is_class=reference.__forward_is_class__)
        return make, (reference.__forward_arg__,), (None, {"__extra_names__": reference.__extra_names__})
