"""Keys and values as people spell them, and what to say when pydantic refuses one."""

import difflib
import re
import reprlib
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter

from ..errors import HSDPError
from .reader import parse_scalar

_FINITE: TypeAdapter[float] = TypeAdapter(Annotated[float, Field(strict=True, allow_inf_nan=False)])
#: What was expected, by the first word of the type of pydantic's error.
_EXPECTED = {"bool": "true or false", "float": "a number such as 3, 0.1 or 1e-4", "tuple": "a list"}


class KeyProblem(ValueError):
    """Its arguments are a message, then the keys that lead from what is being checked to the problem."""


def explain(error: Any) -> str:
    """One of pydantic's errors as a line that starts with the key."""
    path, context, given = error["loc"], error.get("ctx", {}), error["input"]
    if isinstance(cause := context.get("error"), KeyProblem):
        message, path = cause.args[0], path + cause.args[1:]
    elif error["type"] == "literal_error":
        problem = "unknown key" if "[key]" in path else f"{reprlib.repr(unquoted(given))} is not allowed"
        message = f"{problem}. " + suggest(given, re.findall("'(.*?)'", context["expected"]))
    else:
        kind = _EXPECTED.get(error["type"].split("_")[0])
        problem = f"expected {kind}" if kind else cause or error["msg"].removeprefix("Input ")
        try:
            message = f"{problem}, not {reprlib.repr(given)}."
        except ValueError:  # Python refuses to print an integer of thousands of digits.
            message = "the number is out of range."
    return f"{'.'.join(f'{key!s:.80}' for key in path if key != '[key]') or 'top level'}: {message}"


def suggest(wrong: object, names: Collection[str]) -> str:
    spellings = {folded(name): name for name in names}
    nearest = difflib.get_close_matches(folded(wrong)[:80], spellings, n=1, cutoff=0.3)
    return "".join(f"Did you mean '{spellings[name]}'? " for name in nearest) + f"Valid: {', '.join(names)}."


def folded(name: object) -> str:
    return str(name).strip().lower().replace("-", "_")


def unquoted(value: Any) -> Any:
    return parse_scalar(value.strip()) if isinstance(value, str) else value


def nothing(value: Any) -> Any:
    """Python's `None`, typed into a file."""
    return None if isinstance(value, str) and folded(value) == "none" else value


def with_keys(section: Any, names: Collection[str], others: bool = False) -> dict[str, Any]:
    """`section` with each key spelt as in `names`. Keys that are not there pass only with `others`."""
    if not isinstance(section := {} if nothing(section) is None else section, Mapping):
        raise ValueError(f"expected keys and values such as '{next(iter(names))}: ...'")
    spellings, result = {folded(name): name for name in names}, {}
    for key, value in section.items():
        if (name := key if key in names else spellings.get(folded(key), key)) in result:
            raise KeyProblem(f"'{name!s:.80}' appears twice. Keep one.", key)
        result[name] = value
    keys: Any = str if others else Literal[tuple(names)]
    return TypeAdapter(dict[keys, Any]).validate_python(result)


def one_of(*names: str, **aliases: str) -> Callable[[Any], str]:
    literal: Any = Literal[names]
    words = TypeAdapter(literal)
    return lambda value: words.validate_python(aliases.get(folded(value), folded(value)))


def checked(value: Any, check: Callable[[Any], object], *keys: str) -> Any:
    """`value`, once it has passed one of the runtime's own checks. A failure is reported under `keys`."""
    try:
        check(value)
    except HSDPError as error:
        raise KeyProblem(str(error), *keys) from error
    return value


def checked_by(check: Callable[[Any], object]) -> AfterValidator:
    return AfterValidator(lambda value: checked(value, check))


#: May be quoted. An integer stays an integer, and `true` does not count as 1.
NUMBER = BeforeValidator(lambda value: checked(unquoted(value), _FINITE.validate_python))
OPTIONAL = BeforeValidator(nothing)
#: A single name stands for a list of one.
LIST = BeforeValidator(lambda value: [value] if isinstance(value, str) and nothing(value) else nothing(value))
