"""Made-up NVIDIA devices, which the real Python binding reads through the library that nvml.c builds."""

import ctypes
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import pynvml

GIB = 2**30
A100_40, A100_80, T4 = "NVIDIA A100-SXM4-40GB", "NVIDIA A100-SXM4-80GB", "Tesla T4"


@dataclass
class Card:
    name: str = A100_40
    gib: float = 40
    percent: int = 0
    """-1 if it tells none."""
    used: int = GIB // 2
    """Beside what its `processes` use. The driver always keeps a little."""
    processes: dict[int, int] = field(default_factory=dict)
    error: int = 0
    slices: dict[int, "Card"] | None = None
    """By position, if it is in MIG mode."""


def uuid_of(card, position=-1):
    return f"{'GPU' if position < 0 else 'MIG'}-{card:04x}{position + 1:04x}-1111-2222-3333-444455556666"


def build_library(source, target):
    command = ["cc", "-shared", "-fPIC", "-Wall", "-Werror", "-o", target, Path(__file__).with_name(source)]
    subprocess.run(command, check=True)


class Nvml:
    """Each call of the library sees what was last saved."""

    def __init__(self, folder, *cards):
        folder.mkdir(exist_ok=True)
        self.cards, self.init_error = list(cards), 0
        self._file, self._library = folder / "devices", folder / "libnvidia-ml.so.1"
        build_library("nvml.c", self._library)
        self.env = {"LD_LIBRARY_PATH": str(folder), "NVML_STAND_IN": str(self._file)}
        """For a process that is to find it."""
        self.save()

    def load_here(self, monkeypatch):
        """LD_LIBRARY_PATH counts only as a process starts."""
        monkeypatch.setenv("NVML_STAND_IN", str(self._file))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(self._library)))
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})

    def change(self, index, **fields):
        vars(self.cards[index]).update(fields)
        self.save()

    def save(self):
        lines = [str(self.init_error)]
        for index, card in enumerate(self.cards):
            for position, each in {-1: card, **(card.slices or {})}.items():
                mig = int(each.slices is not None) if "A100" in each.name and position < 0 else -1
                used = each.used + sum(each.processes.values())
                numbers = index, position, mig, card.error, each.percent, int(each.gib * GIB), used
                processes = [number for pair in each.processes.items() for number in pair]
                fields = *numbers, uuid_of(index, position), f"{each.name}|", len(each.processes), *processes
                lines.append(" ".join(map(str, fields)))
        (draft := self._file.with_suffix(".draft")).write_text("\n".join(lines) + "\n")
        draft.replace(self._file)
