"""The `-cfg` options: trialyard's own, and `adaptive`."""

from collections.abc import Mapping
from typing import Any

from torchx.specs import runopts
from torchx.util.types import to_dict

from trialyard.model.errors import InvalidRequestError, did_you_mean
from trialyard.model.options import DECLARED, cast_options

ADAPTIVE = "adaptive"


class Options(runopts):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        for name, declared in DECLARED.items():
            kind: Any = declared.type
            self.add(name, type_=kind, default=kind(declared.default), help=declared.metadata["help"])
        self.add(
            ADAPTIVE,
            type_=bool,
            help="Whether the app gives way to others and restarts later. By default only a range does",
        )

    def cfg_from_str(self, cfg_str: str | None) -> dict[str, Any]:
        """TorchX 0.7.0 would drop a misspelt name, and read any other word than `true` as false."""
        cfg: dict[str, Any] = {}
        for name, value in to_dict(cfg_str or "").items():
            if name == ADAPTIVE:
                if value.lower() not in ("true", "false"):
                    raise InvalidRequestError(f"Option {ADAPTIVE} is true or false, but got {value!r}.")
                cfg[name] = value.lower() == "true"
            elif name in DECLARED:
                cfg |= cast_options(f"{name}={value}")
            else:
                known = [*DECLARED, ADAPTIVE]
                raise InvalidRequestError(
                    f"There is no option {name!r}.{did_you_mean(name, known)} "
                    f"The options are {', '.join(known)}."
                )
        return cfg

    def resolve(self, cfg: Mapping[str, Any], **flags: bool) -> Any:
        """TorchX would refuse a whole number of seconds."""
        seconds = (name for name, declared in DECLARED.items() if declared.type is float)
        floats = {name: float(cfg[name]) for name in seconds if type(cfg.get(name)) is int}
        return super().resolve({**cfg, **floats}, **flags)
