"""The limits and counters of the control group that we run in, in either version of the kernel's
interface.
"""

from collections.abc import Iterator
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
            if "usage_usec" in (counters := _counters(folder / "cpu.stat")):
                return counters["usage_usec"] / 1e6
        return None

    def memory_limit(self) -> int | None:
        texts = (
            _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
            for folder in self._folders("memory")
        )
        return min(map(int, filter(str.isdigit, texts)), default=None)

    def memory_used(self) -> int | None:
        """Leaves out the inactive file cache, which the kernel drops when memory runs short."""
        for folder in self._folders("memory"):
            if used := _read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes"):
                counters = _counters(folder / "memory.stat")
                return max(
                    0, int(used) - counters.get("total_inactive_file", counters.get("inactive_file", 0))
                )
        return None

    def _folders(self, controller: str) -> Iterator[Path]:
        """Our own and those above it, whose limits bind us too. A container may see only the topmost."""
        top = self._mount / controller if controller in self._own else self._mount
        own = Path(self._own.get(controller, self._own.get("", "/")).lstrip("/"))
        return (top / each for each in (own, *own.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, _read(path).splitlines())}
