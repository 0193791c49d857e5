"""A trial's output as lines for a log, in which a progress bar costs only a few."""

import math
import re
import time

_LONGEST_LINE = 2**16
_REDRAW_SECONDS = 30
"""A bar that is still being drawn is shown this often."""
_BACK_TO_START = re.compile(rb"\r|\x08{4,}")
_LINE_UP = b"\x1b[A"


class Lines:
    def __init__(self) -> None:
        self._unfinished, self._redraw, self._show_at = b"", b"", math.inf

    def add(self, data: bytes) -> str:
        """Returns the lines that `data` completes."""
        data = self._unfinished + data
        end = data.rfind(b"\n") + 1
        text, self._unfinished = data[:end], data[end:]
        if self._redraw or b"\r" in data or b"\x08" in data:
            text = b"".join(map(self._finished, text.split(b"\n")[:-1])) + self._progress()
        if len(self._unfinished) > _LONGEST_LINE:
            text, self._unfinished = text + self._unfinished, b""
        return text.decode(errors="replace")

    def flush(self) -> str:
        text = self._finished(self._unfinished) if self._unfinished else b""
        text, self._unfinished, self._redraw, self._show_at = text or self._redraw, b"", b"", math.inf
        return text.decode(errors="replace")

    def _finished(self, line: bytes) -> bytes:
        _, moved_up, after = line.rpartition(_LINE_UP)
        shown = _last_drawn(after)
        # To redraw a bar below another, tqdm writes a line break, the bar, and the code that moves back up.
        if moved_up and (not shown.strip() or shown.rstrip().endswith(b"]")):
            self._redraw = shown + b"\n" if shown.strip() else self._redraw
            return b""
        last, self._redraw, self._show_at = self._redraw, b"", math.inf
        return last + shown + b"\n"

    def _progress(self) -> bytes:
        """Also drops what has been drawn over, so that a bar that runs for days takes no memory."""
        if len(parts := _BACK_TO_START.split(self._unfinished)) > 2:
            self._unfinished = b"\r".join([_last_drawn(b"\r".join(parts[:-1])), parts[-1]])
        if len(parts) == 1 and not self._redraw:
            return b""
        if (now := time.monotonic()) < self._show_at:
            self._show_at = min(self._show_at, now + _REDRAW_SECONDS)
            return b""
        self._show_at = now + _REDRAW_SECONDS
        return self._redraw + _last_drawn(self._unfinished).replace(_LINE_UP, b"") + b"\n"


def _last_drawn(line: bytes) -> bytes:
    parts = _BACK_TO_START.split(line)
    return next((part for part in reversed(parts) if part.strip()), parts[-1] if len(parts) == 1 else b"")
