"""The flags that say how a model is loaded, for every command that loads one."""

from typing import Annotated, Any

import typer

from inkstream.settings import Device, Precision


def setting(name: str, description: str, **details: Any) -> Any:
    """A flag that can also be given as an environment variable."""
    variable = f"INKSTREAM_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", envvar=variable, help=description, **details)


MODEL_HELP = "A Hugging Face name, or a folder."

DeviceFlag = Annotated[Device, setting("device", "Where the model runs.")]
PrecisionFlag = Annotated[
    Precision, setting("precision", "Bits per weight. 32 is the slow torch reference.")
]
ThreadsFlag = Annotated[
    int | None, setting("threads", "CPU threads. By default, one for each usable core.", min=1)
]
