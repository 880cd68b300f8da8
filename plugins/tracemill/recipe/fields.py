"""Value types that several sections of a recipe share."""

import os
import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from tracemill.home import home

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*(/[\w.-]+)?")
_EXPONENTS = {"k": "e3", "m": "e6", "b": "e9"}
_GROUPED = re.compile(r"-?[1-9]\d{0,2}([,_\s])\d{3}(\1\d{3})*")
_SCALED = re.compile(r"(\d{1,20}(?:\.\d{1,9})?) ?([kmb]|e\+?\d\d?)")


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, protected_namespaces=(), allow_inf_nan=False, coerce_numbers_to_str=True
    )


def is_url(location: str) -> bool:
    return "://" in location


def without_secrets(location: str) -> str:
    """A URL's login and a signed URL's query are credentials, so messages and published files leave them out."""
    location = re.sub(r"(?<=://)[^/@\s]*@", "", location)
    return location.split("?")[0] if location.startswith(("http://", "https://")) else location


def _name(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", value) or ".." in value:
        raise ValueError(f"{value!r} must be up to 100 letters, digits, '_', '.' or '-'")
    return value


def _whole_number(value: Any) -> Any:
    """A bare point is refused, since 16.000 is sixteen to some people and sixteen thousand to others."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if re.fullmatch(r"-?\d+", text) or _GROUPED.fullmatch(text):
        return int(re.sub(r"[,_\s]", "", text))
    if scaled := _SCALED.fullmatch(text):
        number = Decimal(scaled[1] + _EXPONENTS.get(scaled[2], scaled[2]))
        if number == int(number):
            return int(number)
    raise ValueError(f"{value!r} is not a whole number; write it as 16384, 16,384, 50k or 1.5M")


def _seconds(value: Any) -> Any:
    if isinstance(value, str):
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd]?)", value.strip())
        if not match:
            raise ValueError(f"{value!r} is not a duration; write seconds, or 90s, 15m, 8h or 2d")
        return float(match[1]) * _UNIT_SECONDS.get(match[2], 1)
    return value


def _time_of_day(value: Any) -> str:
    if not (match := re.fullmatch(r"([01]?\d|2[0-3]):([0-5]\d)", str(value).strip())):
        raise ValueError(f'{value!r} is not a time of day; write hours and minutes in UTC, such as "06:00" or "18:30"')
    return f"{match[1]:0>2}:{match[2]}"


def _no_login(url: str) -> str:
    if "@" in urlsplit(url).netloc:
        raise ValueError("the URL holds a login; secrets come from the environment or a connection")
    return url


def _server_url(value: str) -> str:
    parts = urlsplit(_no_login(value))
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.port == 0:
        raise ValueError("write a server's address as http://host:port")
    return value.rstrip("/").removesuffix("/v1")


def _absolute(value: str, info: ValidationInfo) -> str:
    if not value or "\0" in value or len(value) > 4096:
        raise ValueError("must be a path or a URL")
    # Only these two: any other variable might hold a secret, and recipes are published.
    places = {"HOME": str(home()), "OUTPUT": os.environ.get("TRACEMILL_OUTPUT") or str(home() / "datasets")}
    value = re.sub(r"^\$\{?TRACEMILL_(HOME|OUTPUT)\b\}?", lambda found: places[found[1]], value)
    if is_url(value):
        return _no_login(value)
    base: Path = (info.context or {}).get("folder", Path.cwd())
    # Not resolve(): following a virtual environment's `python` link would leave the environment.
    try:
        return os.path.normpath(base / Path(value).expanduser())
    except RuntimeError:
        raise ValueError(f"there is no home folder {value.split('/')[0]}; write ~/ for your own") from None


def _hub_id_or_folder(value: str, info: ValidationInfo) -> str:
    if is_url(value):
        raise ValueError("must be a Hub id such as Qwen/Qwen3-8B, or a local folder")
    local = _absolute(value, info)
    # Without a context this is a stored recipe, whose folders are absolute already.
    is_folder = info.context is not None and os.path.isdir(local)  # noqa: PTH112  It never raises.
    return value if _HUB_ID.fullmatch(value) and not is_folder else local


def _program(value: str, info: ValidationInfo) -> str:
    return _absolute(value, info) if "/" in value else value


def _function(value: str, info: ValidationInfo) -> str:
    place, _, name = value.rpartition(":")
    if not place or not name.isidentifier():
        raise ValueError("write package.module:function, or file.py:function")
    return f"{_absolute(place, info)}:{name}" if place.endswith(".py") else value


OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Function = Annotated[str, AfterValidator(_function)]
Name = Annotated[str, AfterValidator(_name)]
Seconds = Annotated[float, BeforeValidator(_seconds), Field(gt=0)]
TimeOfDay = Annotated[str, BeforeValidator(_time_of_day)]
Share = Annotated[float, Field(ge=0, le=1)]
WholeNumber = Annotated[int, BeforeValidator(_whole_number)]
Count = Annotated[int, Field(ge=1, strict=True), BeforeValidator(_whole_number)]
Location = Annotated[str, AfterValidator(_absolute)]
HubIdOrFolder = Annotated[str, AfterValidator(_hub_id_or_folder)]
Program = Annotated[str, AfterValidator(_program)]
ServerUrl = Annotated[str, AfterValidator(_server_url)]
