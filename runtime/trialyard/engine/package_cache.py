"""Runs Ray's runtime environment agent with a cache of unpacked packages that checks itself and stays small.

Ray's own cache assumes that a package stays on disk once it has been unpacked. After the temporary folder is
removed, or the disk fills in mid-unpack, no worker could use that package until Ray was restarted.

Like ray_private.py, it uses names that Ray does not promise to keep. tests/cluster/test_bad_nodes.py and
test_ray_private.py cover them.
"""

import logging
import os
import runpy
import shutil
import sys
from pathlib import Path
from typing import Any

from ray._private.runtime_env import packaging, plugin
from ray._private.runtime_env.uri_cache import URICache

CACHE_BYTES = 256 * 2**20
"""Above this, packages that no worker uses are removed."""
SMALLEST_CHARGE_BYTES = 4 * 2**20
"""What a smaller package counts as, which bounds their number too."""

log = logging.getLogger(__name__)


class PackageCache(URICache):  # type: ignore[misc]
    """For Ray's `py_modules` or `working_dir` plugin. Ray unpacks any package that is not `in` the cache."""

    def __init__(self, owner: Any) -> None:
        super().__init__(self._delete, CACHE_BYTES)
        self._owner = owner
        self._packages: dict[str, tuple[int, list[Path]]] = {}
        """By URI: the bytes that it counts as, and the paths that must exist."""

    def __contains__(self, uri: str) -> bool:
        if uri in self._packages and not all(map(os.path.lexists, self._packages[uri][1])):
            self._used_uris.discard(uri)
            self._unused_uris.discard(uri)
            self._total_size_bytes -= self._delete(uri, log)
        return uri in self._packages

    def add(self, uri: str, size_bytes: int, logger: logging.Logger = log) -> None:
        # Workers that start together each find the package missing, and each add it.
        if uri in self._packages:
            self.mark_used(uri, logger)
            return
        paths = []
        if not packaging.get_local_dir_uri_path(uri):
            paths.append(folder := self._folder(uri))
            # A working directory is the tasks' own, and they may delete its files.
            if self._owner.name == "py_modules":
                paths += [path for path in folder.rglob("*") if "__pycache__" not in path.parts]
        self._packages[uri] = max(size_bytes, SMALLEST_CHARGE_BYTES), paths
        super().add(uri, self._packages[uri][0], logger)

    def _delete(self, uri: str, _: logging.Logger) -> int:
        size, paths = self._packages.pop(uri)
        if paths:
            shutil.rmtree(paths[0], ignore_errors=True)
            for lock in paths[0].parent.glob(f"{paths[0].name}.*lock"):
                lock.unlink(missing_ok=True)
        return size

    def _folder(self, uri: str) -> Path:
        return Path(packaging.get_local_dir_from_uri(uri, self._owner._resources_dir))


def install() -> None:
    manager = plugin.RuntimeEnvPluginManager
    rays_cache, rays_unzip = manager.create_uri_cache_for_plugin, packaging.unzip_package

    def cache_for(self: Any, owner: Any) -> Any:
        return PackageCache(owner) if owner.name in ("py_modules", "working_dir") else rays_cache(self, owner)

    def unzip(package_path: str, target_dir: str, **options: Any) -> None:
        try:
            rays_unzip(package_path, target_dir, **options)
        except OSError:
            # Ray's next try would take the half-filled folder for the whole package.
            shutil.rmtree(target_dir, ignore_errors=True)
            Path(package_path).unlink(missing_ok=True)
            raise

    manager.create_uri_cache_for_plugin, packaging.unzip_package = cache_for, unzip


if __name__ == "__main__":
    install()
    # The first argument is Ray's own script.
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
