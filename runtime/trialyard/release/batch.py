"""Runs tests one after another, telling the user how each went and keeping the reports up to date."""

import re
import signal
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

from trialyard.model.errors import InvalidRequestError
from trialyard.release.results import Result, write_reports
from trialyard.release.runner import OpenCluster, run_test
from trialyard.release.suite import Form
from trialyard.text import counted, printable, table_lines

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_LOG_LINES_SHOWN = 15


def run_batch(
    forms: list[Form],
    open_cluster: OpenCluster,
    output: Path,
    *,
    suite_name: str,
    smoke_test: bool,
    say: Callable[[str], None],
) -> list[Result]:
    """One result for each form. After a signal to stop, the tests that are left stay `not-run`."""
    output = output.absolute()
    definitions = [form.definition for form in forms]
    results = [Result(each.name, each.group, each.stable, "not-run") for each in definitions]

    def save() -> None:
        write_reports(output, results, suite_name=suite_name, smoke_test=smoke_test)

    try:
        output.mkdir(parents=True, exist_ok=True)
        save()
    except OSError as error:
        raise InvalidRequestError(
            f"cannot write to {output}: {error.strerror}. Choose another --output."
        ) from None
    with _interrupting_once():
        with suppress(KeyboardInterrupt):
            for index, (form, name) in enumerate(zip(forms, _folder_names(forms), strict=True)):
                say(
                    printable(
                        f"[{index + 1}/{len(forms)}] {form.definition.name}: log in {output / name}/test.log"
                    )
                )
                result = results[index] = run_test(form, open_cluster, output / name, smoke_test=smoke_test)
                save()
                for line in _outcome_lines(result):
                    say(line)
                if result.status == "interrupted":
                    break
        save()
    for line in _summary_lines(results, output):
        say(line)
    return results


@contextmanager
def _interrupting_once() -> Iterator[None]:
    """The first signal raises KeyboardInterrupt. Later ones are dropped, so that teardown finishes."""
    interrupted = False

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal interrupted
        if not interrupted:
            interrupted = True
            raise KeyboardInterrupt

    # A signal that the caller has us ignore, as nohup does, stays ignored.
    heeded = [number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, interrupt) for number in heeded}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _folder_names(forms: list[Form]) -> list[str]:
    """Test names may hold anything, slashes included. These are safe, and differ in more than case."""
    names, taken = [], {"results.json", "junit.xml"}
    for form in forms:
        name = stem = re.sub(r"[^\w.-]+", "_", form.definition.name)[:60].strip(".-") or "test"
        copy = 1
        while name.lower() in taken:
            copy += 1
            name = f"{stem}-{copy}"
        taken.add(name.lower())
        names.append(name)
    return names


def _outcome_lines(result: Result) -> list[str]:
    retried = f" ({counted(len(result.attempts), 'attempt')})" if len(result.attempts) > 1 else ""
    outcome = f"  {result.status} in {result.seconds:.1f} s{retried}: {result.message}".removesuffix(": ")
    tail = result.log_tail(_LOG_LINES_SHOWN) if result.status in ("failed", "timeout") else []
    return [*map(printable, outcome.splitlines()), *(f"  | {line}" for line in tail)]


def _summary_lines(results: list[Result], output: Path) -> list[str]:
    rows = [["TEST", "RESULT", "SECONDS", "ATTEMPTS"]]
    for result in results:
        name = result.name if result.stable else f"{result.name} (unstable)"
        rows.append([name, result.status, f"{result.seconds:.1f}", str(len(result.attempts))])
    counts = Counter(result.status for result in results)
    totals = ", ".join(f"{count} {status}" for status, count in counts.items())
    return [
        "",
        *table_lines(rows),
        "",
        printable(f"{totals}. Logs, results.json and junit.xml are in {output}"),
    ]
