"""Pickles of configurations that a searcher or a scheduler has made, and of the results that hold them.

An object that the sweep's space holds is named by its position there. So a data set in a configuration is
not stored and sent again with each trial, and a function arrives as the very one that the space has.
"""

import io
import pickle
import sys
from collections.abc import Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any


class _ByName(pickle.Pickler):
    """Loading a class that came by value would replace the methods of the original. So a function or a class
    of the script goes by its name, and its value is used only where the script's module lacks that.
    """

    def reducer_override(self, each: Any) -> Any:
        if isinstance(each, type | FunctionType) and each.__module__ == "__main__":
            import cloudpickle

            name = each.__qualname__
            with suppress(pickle.PicklingError, TypeError):  # Its name may do.
                if vars(sys.modules["__main__"]).get(name) is each:
                    return _definition, (name, cloudpickle.dumps(each))
        return NotImplemented


def _definition(name: str, by_value: bytes) -> object:
    script = sys.modules["__main__"]
    if not hasattr(script, name):
        setattr(script, name, pickle.loads(by_value))
    return getattr(script, name)


def dumps(value: object, shared: Sequence[object]) -> bytes:
    positions = {id(each): position for position, each in enumerate(shared)}

    def dump(base: Any) -> bytes:
        class Pickler(base):  # type: ignore[misc]
            def persistent_id(self, each: object) -> int | None:
                return positions.get(id(each))

        (Pickler if positions else base)(file := io.BytesIO()).dump(value)
        return file.getvalue()

    try:
        return dump(_ByName)
    except (pickle.PicklingError, AttributeError, TypeError):
        import cloudpickle

        return dump(cloudpickle.CloudPickler)


def loads(data: bytes, shared: Sequence[object]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, position: int) -> object:
            return shared[position]

    return Unpickler(io.BytesIO(data)).load()
