"""Recognises a search space in another tuner's spelling, which a job file would take for a constant.

Tuners differ in their words more than in their grammar: a mapping names a kind of space, and gives bounds or
values. So the words are listed here by what they mean, in lower case and without `_` or `-`.
"""

import re
from typing import Any, NamedTuple

from trialyard.userfiles.job_spaces import options_of, unquoted
from trialyard.userfiles.spelling import argument_text

OUR_SPACES = (
    "{uniform: [a, b]}, {loguniform: [a, b]}, {randint: [a, b]}, {choice: [...]} or {grid_search: [...]}"
)

_MEANINGS = {
    "kind": "distribution type parametertype kind valuetype name method suggest sampler dist",
    "scale": "log logscale scale scaletype scalingtype scaling sampling prior",
    "lower": "min minval minvalue minimum low lower lowerbound",
    "upper": "max maxval maxvalue maximum high upper upperbound",
    "bounds": "bounds range interval",
    "values": "values vals choices options categories list feasiblepoints",
    "value": "value val args",
    "normal": "mu sigma",
    "detail": "base q step stepsize num count label default defaultvalue parameterid parametername "
    "probabilities isordered sortvalues digits start stop",
}
_MEANING_OF = {word: meaning for meaning, words in _MEANINGS.items() for word in words.split()}
_WRAPPER = re.compile(r"feasiblespace|searchspace|attributes|(double|integer|categorical|discrete)valuespec")
"""Katib, Optuna and Vertex put the bounds or values one level down, under such a key."""
_ONLY_TUNERS_SAY = re.compile(r"feasiblespace|\w+valuespec|scal(e|ing)type|parameter(type|id)|samplefrom")
_DISTRIBUTION = r"(q|inv|int|discrete)?(log)?(uniform(int|float)?|normal|randint|randn)(values)?|p?choice"
_KIND = re.compile(
    rf"(tune|hp|suggest)?({_DISTRIBUTION}|(int)?log|int|integer|float|double|real|continuous|categorical"
    r"|discrete|ordinal|range|(lin|log|geom)space|grid|const|constant|fixed)(distribution|parameter)?"
)
_SURE_CALL = re.compile(
    r"((ray\.)?tune|ty|trialyard|(hyperopt\.)?hp|scope|nni)\.\w+\(.*\)|trial\.suggest_\w+\(.*\)"
    r"|(optuna\.)?(distributions\.)?(float|int|categorical)distribution\(.*\)"
    r"|(continuous|integer|categorical)parameter\(.*\)"
    r"|(\w*~)?(q?(log_?)?(uniform|randint)|choices?|grid_search|interval|range)[(\[].*[)\]]"
    r"|(tag|int|float|sort|shuffle)\(.*\b(interval|range|choice)\(.*\)"
)
_LIKELY_CALL = re.compile(
    r"(q?(log)?normal|q?randn|real|integer|categorical|glob|(lin|log)space)[(\[].*[)\]]"
)


class ForeignSpace(NamedTuple):
    is_sure: bool
    """Otherwise it could also be meant as a constant."""
    ours: str
    """How a job file spells it, or all of our spaces if none is the same."""


def foreign_space(value: Any) -> ForeignSpace | None:
    if isinstance(value, str):
        return _from_text(value.strip())
    return _from_mapping(value) if isinstance(value, dict) else None


def _from_text(text: str) -> ForeignSpace | None:
    """Such as `tune.uniform(0, 1)`, `hp.choice('x', [1, 2])` or Hydra's `tag(log, interval(1, 9))`."""
    # Inside {...}, YAML ends the text at the call's first comma.
    call = text.lower() + ")" * (text.count("(") > text.count(")"))
    if not ((is_sure := bool(_SURE_CALL.fullmatch(call))) or _LIKELY_CALL.fullmatch(call)):
        return None
    # Hyperopt's loguniform, like others', takes exponents. So only calls that mean what ours do are copied.
    same = re.fullmatch(
        r"(?:(?:ray\.)?tune\.|ty\.)?(uniform|loguniform|randint|choice|grid_search)\(\[?([^()\[\]=]*)\]?\)",
        text,
    )
    return ForeignSpace(is_sure, f"{{{same[1]}: [{same[2]}]}}" if same else OUR_SPACES)


def _from_mapping(mapping: dict[Any, Any]) -> ForeignSpace | None:
    entries = {_word(key): each for key, each in mapping.items()}
    is_tuners = "_type" in mapping or any(map(_ONLY_TUNERS_SAY.fullmatch, entries))
    for key, inner in list(entries.items()):
        if isinstance(inner, dict) and (_WRAPPER.fullmatch(key) or key in ("value", "range")):
            entries[key] = None
            entries |= {_word(name): each for name, each in inner.items()}
    if any(
        options_of(each) or not isinstance(each, str | int | float | list | None) for each in entries.values()
    ):
        return None  # It holds parameters of its own.
    given = {
        _MEANING_OF.get(key, "other"): each for key, each in entries.items() if not _WRAPPER.fullmatch(key)
    }
    kinds = [_word(each) for key, each in entries.items() if _MEANING_OF.get(key) == "kind"]
    kind = " ".join(filter(_KIND.fullmatch, kinds))
    has_range = given.keys() >= {"lower", "upper"} or isinstance(given.get("bounds"), list)
    has_values = isinstance(given.get("values"), list)
    if len(entries) == 1:
        ((key, only),) = entries.items()
        if key == "samplefrom" or (key.startswith(("tune", "hp")) and _KIND.fullmatch(key)):
            return ForeignSpace(True, OUR_SPACES)
        if isinstance(only, list) and _KIND.fullmatch(key):
            return ForeignSpace(False, OUR_SPACES)
    if not (has_range or has_values or (kind and given.keys() & {"value", "normal"})):
        return ForeignSpace(False, "the value alone") if list(entries) == ["value"] else None
    ours = _our_spelling(kind, given)
    if "other" in given and not is_tuners:
        return ForeignSpace(False, ours) if kind else None
    # `{type: constant, value: 0.1}` is how many programs describe a schedule or an initialiser.
    is_fixed = not (has_range or has_values) and not re.search(f"{_DISTRIBUTION}|range|space", kind)
    is_sure = (
        is_tuners or bool(kind and not is_fixed) or (has_range and isinstance(given.get("scale"), bool | str))
    )
    return ForeignSpace(is_sure or (bool(kind) and bool(entries.keys() & {"val", "distribution"})), ours)


def _our_spelling(kind: str, given: dict[str, Any]) -> str:
    values = given.get("values", given.get("value") if re.search(r"\bchoice", kind) else None)
    if isinstance(values, list):
        return f"{{choice: {argument_text(values)}}}"
    if re.search("const|fixed", kind):
        return "the value alone"
    bounds = given.get("bounds") or given.get("value") or [given.get("lower"), given.get("upper")]
    numbers = [unquoted(each) for each in bounds] if isinstance(bounds, list) else []
    if len(numbers) != 2 or not all(isinstance(each, int | float) for each in numbers) or "normal" in kind:
        return OUR_SPACES
    lower, upper = numbers
    if "log" in kind or given.get("scale") is True or re.search("log|true|yes", _word(given.get("scale"))):
        # The bounds of Determined's `log` and of W&B's `log_uniform` are exponents.
        if lower <= 0 or kind == "log":
            return "{loguniform: [a, b]}, with the bounds themselves and not their exponents"
        return f"{{loguniform: [{lower}, {upper}]}}"
    are_whole = isinstance(lower, int) and isinstance(upper, int)
    if "int" in kind or (are_whole and not re.search("uniform|float|double|real|continuous", kind)):
        return f"{{randint: [{lower}, {upper + ('randint' not in kind)}]}}, whose upper bound is excluded"
    return f"{{uniform: [{lower}, {upper}]}}"


def _word(key: object) -> str:
    return re.sub(r"[\s_.-]", "", str(key).lower())
