"""The limits and counters of the control group that we run in, in either version of the kernel's
interface.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path


class Cgroup:
    def __init__(self, root: Path = Path("/")) -> None:
        self._mount = root / "sys/fs/cgroup"
        self._own: dict[str, str] = {}
        for line in _read(root / "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            self._own |= dict.fromkeys(controllers.split(","), path)

    def cpu_limit(self) -> float | None:
        """The quota, in CPUs. The cpuset needs no reading, since it is a part of the affinity."""
        quotas = []
        for folder in self._folders("cpu"):
            old = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
            match (_read(folder / "cpu.max") or old).split():
                case [quota, period] if quota.isdigit():
                    quotas.append(int(quota) / int(period))
        return min(quotas, default=None)

    def cpu_seconds(self) -> float | None:
        for folder in self._folders("cpuacct"):
            if nanoseconds := _read(folder / "cpuacct.usage"):
                return int(nanoseconds) / 1e9
            if "usage_usec" in (counters := read_counters(folder / "cpu.stat")):
                return counters["usage_usec"] / 1e6
        return None

    def memory_limit(self) -> int | None:
        return min(self.memory_limits().values(), default=None)

    def memory_limits(self) -> dict[Path, int]:
        """By the folder of each cgroup that has one."""
        texts = {
            folder: _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
            for folder in self._folders("memory")
        }
        return {folder: int(text) for folder, text in texts.items() if text.isdigit()}

    def memory_used(self) -> int | None:
        """Leaves out the inactive file cache, which the kernel drops when memory runs short."""
        for folder in self._folders("memory"):
            if (used := memory_used_in(folder, less=["inactive_file"])) is not None:
                return used
        return None

    def own_folder(self, controller: str) -> Path:
        return next(filter(Path.exists, self._folders(controller)), self._mount)

    def _folders(self, controller: str) -> Iterator[Path]:
        """Our own and those above it, whose limits bind us too. A container may see only the topmost."""
        top = self._mount / controller if controller in self._own else self._mount
        own = Path(self._own.get(controller, self._own.get("", "/")).lstrip("/"))
        return (top / each for each in (own, *own.parents))


def memory_used_in(folder: Path, less: Iterable[str]) -> int | None:
    """`less` names counters of memory.stat."""
    if not (used := _read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes")):
        return None
    counters = read_counters(folder / "memory.stat")
    return max(0, int(used) - sum(counters.get(f"total_{name}", counters.get(name, 0)) for name in less))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def read_counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, _read(path).splitlines())}
