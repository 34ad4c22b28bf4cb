"""Options that several commands take."""

from typing import Annotated

import typer

from dsv4_cute.jit.spec import ARCHS

Arch = Annotated[
    str | None, typer.Option(help=f"{', '.join(ARCHS.values())}. By default this GPU's; with it no GPU is needed.")
]
Cuda = Annotated[int | None, typer.Option(help="12 or 13, as in the torch that will serve. By default this torch's.")]
Compute = Annotated[str | None, typer.Option(help="The experts' arithmetic: bf16, fp8 or fp4. By default all but fp4.")]
Jobs = Annotated[int | None, typer.Option(min=1, help="Compilers to run at once. By default one a core, up to 8.")]
