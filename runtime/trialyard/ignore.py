"""Gitignore patterns, for what is neither shipped nor kept."""

from collections.abc import Sequence

from trialyard.model.errors import InvalidRequestError


class Ignored:
    def __init__(self, patterns: Sequence[str]) -> None:
        import pathspec  # It is slow to import, and a slot needs it only if its sweep has patterns.

        try:
            self._spec = pathspec.GitIgnoreSpec.from_lines(patterns)
        except ValueError as error:
            raise InvalidRequestError(f"excludes or .trialyardignore has a mistake: {error}.") from None

    def __call__(self, relative: str, is_folder: bool) -> bool:
        return self._spec.match_file(f"{relative}/" if is_folder else relative)
