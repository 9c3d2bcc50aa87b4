"""Pipelines as text: `name,name{option=value option=value}`."""

import ast
import inspect
import re
from collections.abc import Callable
from dataclasses import MISSING, fields
from difflib import get_close_matches
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin

from ringloom import compile as exported
from ringloom.compile.pipelines.circuit import default_circuit_pipeline
from ringloom.compile.pipelines.interpreted import interpreted_passes
from ringloom.compile.pipelines.optimization import default_optimization_pipeline
from ringloom.pipeline import Pass, Pipeline
from ringloom.support.errors import InputError

_GROUPS: dict[str, Callable[[], tuple[Pass, ...]]] = {
    "default": interpreted_passes,
    "optimize": lambda: default_optimization_pipeline().passes,
}
_ENTRY = re.compile(r"\s*([\w.-]+)\s*(?:\{([^{}]*)\})?\s*(?:,|$)")
_OPTION = re.compile(r"[\s,]*([\w-]+)=(\([^()]*\)|[^\s,]+)[\s,]*")
_WORDS = {"true": True, "false": False, "none": None}


@cache
def built_in_passes() -> dict[str, type]:
    """The classes of the passes that `ringloom.compile` exports or that `build` runs, by name."""
    classes = [getattr(exported, title) for title in vars(exported)["__all__"] if title.endswith("Pass")]
    classes += map(type, default_circuit_pipeline().passes)
    return dict(sorted((cls.name, cls) for cls in classes if hasattr(cls, "__dataclass_fields__")))


def _scan(pattern: re.Pattern[str], text: str, wanted: str) -> list[re.Match[str]]:
    found, position = [], 0
    while text[position:].strip():
        if (match := pattern.match(text, position)) is None:
            raise InputError(f"Expected {wanted} at {text[position:]!r}.")
        found.append(match)
        position = match.end()
    return found


def _value(text: str) -> object:
    try:
        return _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _fits(value: object, kind: object) -> bool:
    if isinstance(kind, UnionType):
        return any(_fits(value, part) for part in get_args(kind))
    return type(value) is (get_origin(kind) or kind) or (kind, type(value)) == (float, int)


def construct(cls: Any, title: str, options: str) -> Any:
    """An instance of a dataclass, from `option=value` pairs."""
    given = {match[1].replace("-", "_"): _value(match[2]) for match in _scan(_OPTION, options, "option=value")}
    known = {field.name: field for field in fields(cls) if field.init}
    for name, value in given.items():
        if name not in known:
            raise InputError(f"{title} has no option {name!r}. It has: {', '.join(known) or 'none'}.")
        if not _fits(value, kind := known[name].type):
            wanted = getattr(kind, "__name__", kind)
            raise InputError(f"The option {name} of {title} must be of type {wanted}, not {value!r}.")
    if missing := [n for n, f in known.items() if n not in given and f.default is f.default_factory is MISSING]:
        raise InputError(f"{title} also needs {' and '.join(missing)}.")
    try:
        return cls(**given)
    except (TypeError, ValueError) as error:
        raise InputError(f"{title}: {error}.") from None


def parse_pipeline(text: str) -> Pipeline:
    """The pipeline of the built-in passes that a text names. It imports nothing by name."""
    passes: list[Pass] = []
    for name, options in (match.groups() for match in _scan(_ENTRY, text, "the name of a pass")):
        if name in _GROUPS and options is None:
            passes += _GROUPS[name]()
        elif name in built_in_passes():
            passes.append(construct(built_in_passes()[name], name, options or ""))
        else:
            near = get_close_matches(name, [*built_in_passes(), *_GROUPS], n=1)
            advice = f"Did you mean {near[0]}?" if near and near != [name] else "See `ringloom opt --list`."
            raise InputError(f"There is no pass {name!r}. {advice}")
    return Pipeline(tuple(passes))


def describe_passes() -> str:
    """Each pass with the options that text can set and its summary, then the groups."""
    lines = []
    for name, cls in built_in_passes().items():
        options = [
            f"{field.name}=…" if field.default is MISSING else f"{field.name}={field.default}"
            for field in fields(cls)
            if field.name != "name" and field.default_factory is MISSING and not callable(field.default)
        ]
        summary = " ".join((inspect.getdoc(cls) or "").partition("\n\n")[0].split())
        lines.append(f"{name}{'{' + ' '.join(options) + '}' if options else ''}\n    {summary}")
    lines += (f"{name}\n    Stands for {','.join(step.name for step in group())}" for name, group in _GROUPS.items())
    return "\n".join(lines)
