"""Options that several commands take."""

from typing import Annotated

import typer

from dsv4_cute.formats.packed import LAYOUTS
from dsv4_cute.jit.spec import ARCHS

_MODES = ", ".join(sorted({mode for _, mode in LAYOUTS}))
Arch = Annotated[
    str | None, typer.Option(help=f"{', '.join(ARCHS.values())}. By default this GPU's; with it no GPU is needed.")
]
Cuda = Annotated[int | None, typer.Option(help="12 or 13, as in the torch that will serve. By default this torch's.")]
Compute = Annotated[str | None, typer.Option(help=f"The experts' arithmetic: {_MODES}. By default all but fp4.")]
Jobs = Annotated[int | None, typer.Option(min=1, help="Compilers to run at once. By default one a core, up to 8.")]
