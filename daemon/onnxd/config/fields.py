"""The types that the configuration's tables are made of."""

import shlex
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

Count = Annotated[int, Field(gt=0, strict=True)]
NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}"
Name = Annotated[str, Field(pattern=f"^{NAME}$")]
Share = Annotated[float, Field(gt=0, le=1)]
Listed = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
ShellWords = BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value)


def _from_base(path: Path, info: ValidationInfo) -> Path:
    return Path(info.context or "", path.expanduser())


Absolute = Annotated[Path, AfterValidator(_from_base)]
Resolved = Annotated[Absolute, AfterValidator(lambda path: path.resolve())]
Folders = Annotated[tuple[Resolved, ...], Listed]


class ConfigError(Exception):
    pass


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
