"""Pickles of configurations that a searcher or a scheduler has made, and of the results that hold them.

An object that the sweep's space holds is named by its position there. So a data set in a configuration is
not stored and sent again with each trial, and a function arrives as the very one that the space has.
"""

import io
import pickle
from collections.abc import Sequence
from typing import Any


def dumps(value: object, shared: Sequence[object]) -> bytes:
    positions = {id(each): position for position, each in enumerate(shared)}

    def dump(base: Any) -> bytes:
        class Pickler(base):  # type: ignore[misc]
            def persistent_id(self, each: object) -> int | None:
                return positions.get(id(each))

        (Pickler if positions else base)(file := io.BytesIO()).dump(value)
        return file.getvalue()

    # By name where that works: loading a class that came by value would replace the methods of the original.
    try:
        return dump(pickle.Pickler)
    except (pickle.PicklingError, AttributeError, TypeError):
        import cloudpickle

        return dump(cloudpickle.CloudPickler)


def loads(data: bytes, shared: Sequence[object]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, position: int) -> object:
            return shared[position]

    return Unpickler(io.BytesIO(data)).load()
