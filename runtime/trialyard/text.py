"""Text for terminals."""

from collections.abc import Iterable, Mapping, Sequence


def printable(text: str) -> str:
    """Control characters are spelt out, so that users' text cannot drive the terminal."""
    return "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in text)


def brief(value: object, length: int = 40) -> str:
    text = printable(f"{value:.5g}" if isinstance(value, float) else str(value)).replace("\n", " ")
    return text if len(text) <= length else f"{text[: length - 3]}..."


def pairs(values: Mapping[str, object], most: int = 8) -> str:
    shown = [f"{brief(name)}={brief(value)}" for name, value in list(values.items())[:most]]
    return ", ".join(shown + ["..."] * (len(values) > most))


def duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours} h {minute} min" if hours else f"{minute} min {second} s" if minute else f"{seconds:.1f} s"
