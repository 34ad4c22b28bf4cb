"""`dsv4-cute warmup`."""

import time
from typing import Annotated

import typer

from dsv4_cute.cli.options import Arch, Compute, Cuda, Jobs
from dsv4_cute.cli.output import AsJson, print_json
from dsv4_cute.jit.build import require_saved
from dsv4_cute.warming.manifest import built_in_models
from dsv4_cute.warming.warm import DEFAULT_MAX_TOKENS, warm_model


def warmup(
    model: Annotated[str, typer.Argument(help=f"{', '.join(built_in_models())}, a manifest, or a checkpoint folder.")],
    arch: Arch = None,
    cuda: Cuda = None,
    compute: Compute = None,
    tp: Annotated[int, typer.Option(min=1, help="Ranks that share each expert.")] = 1,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in a call.")] = DEFAULT_MAX_TOKENS,
    jobs: Jobs = None,
    as_json: AsJson = False,
) -> None:
    """Compile every kernel that a model needs into the cache."""
    start = time.perf_counter()
    build = warm_model(model, arch=arch, cuda=cuda, compute=compute, tp=tp, max_tokens=max_tokens, jobs=jobs)
    require_saved(build.entries.values())
    found, size = len(build.entries) - build.built, sum(len(entry.binary) for entry in build.entries.values())
    seconds = round(time.perf_counter() - start, 1)
    if as_json:
        print_json({"found": found, "built": build.built, "bytes": size, "seconds": seconds})
    else:
        print(f"{len(build.entries)} kernels, {size / 1e6:.1f} MB: {found} found, {build.built} built, in {seconds} s")
