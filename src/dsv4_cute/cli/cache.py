"""`dsv4-cute cache ...`"""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from dsv4_cute.cli.options import Arch, Cuda
from dsv4_cute.cli.output import AsJson, amount, print_json, print_table
from dsv4_cute.jit import cache
from dsv4_cute.jit.build import build_all, export, require_saved
from dsv4_cute.jit.inventory import Item, prunable, survey
from dsv4_cute.jit.progress import progress_on_stderr
from dsv4_cute.jit.runtime import current_gpu, resolve_target
from dsv4_cute.jit.spec import check_arch, parse_spec

app = typer.Typer(help="Inspect, clean and ship the compiled kernels.", no_args_is_help=True, rich_markup_mode=None)


def all_items() -> list[Item]:
    return [item for store in cache.stores() for item in survey(store)]


def store_faults() -> list[str]:
    """What is wrong with the folders themselves. A user's cache that does not exist yet is no fault."""
    return [fault for store in cache.stores() if (fault := store.fault())]


def _row(item: Item) -> dict[str, Any]:
    entry = item.entry
    return {
        "kernel": item.spec and str(item.spec),
        "arch": entry and entry.recipe["arch"],
        "toolchain": item.folder.name,
        "bytes": item.size,
        "built": entry and datetime.fromtimestamp(entry.built, UTC).isoformat(timespec="seconds"),
        "state": item.state,
        "problem": item.problem,
        "path": str(item.folder),
    }


def _amount(items: list[Item]) -> str:
    return amount(len(items), sum(item.size for item in items))


@app.command("list")
def list_entries(as_json: AsJson = False) -> None:
    """List the entries of the bundles and of the writable cache."""
    stores = {store: survey(store) for store in cache.stores()}
    if as_json:
        print_json([_row(item) for items in stores.values() for item in items])
        return
    for store, items in stores.items():
        print(f"{'Bundle' if store.is_bundle else 'Cache'} {store.root}: {store.fault() or _amount(items)}")
        rows = [_row(item) | {"kernel": str(item.spec or item.folder)} for item in items]
        print_table(sorted(rows, key=lambda row: row["kernel"]), ("state", "arch", "toolchain", "bytes", "kernel"))


@app.command()
def verify(as_json: AsJson = False) -> None:
    """Check every entry's checksum. Exits with 1 if one is damaged or untrusted, or if a bundle is missing."""
    items, faults = all_items(), store_faults()
    bad = [_row(item) for item in items if item.state in ("damaged", "untrusted")]
    if as_json:
        print_json({"checked": len(items), "bad": bad, "folder_faults": faults})
    else:
        print_table(bad, ("state", "path", "problem"))
        print(*faults, f"{_amount(items)} checked: {len(bad)} bad", sep="\n")
    if bad or faults:
        raise typer.Exit(1)


@app.command()
def prune(
    older_than: Annotated[
        float | None, typer.Option(min=0, metavar="DAYS", help="Also remove entries built longer ago.")
    ] = None,
    max_size: Annotated[
        float | None, typer.Option(min=0, metavar="MB", help="Also remove the oldest entries, until the rest fit.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove every entry.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove the entries that this version cannot use from the writable cache. Safe while servers run."""
    store = cache.user_store()
    if store is None:
        raise RuntimeError("there is no home folder, and so no cache to prune: name one in DSV4_CUTE_CACHE_DIR")
    if fault := store.fault():
        raise PermissionError(fault)
    items = survey(store)
    doomed = prunable(
        items,
        older_than_s=None if older_than is None else older_than * 86400,
        max_bytes=0 if everything else None if max_size is None else max_size * 1e6,
    )
    if not dry_run:
        for item in doomed:
            store.remove(item.folder)
        store.remove_leftovers()
    if as_json:
        print_json({"removed": [_row(item) for item in doomed], "kept": len(items) - len(doomed), "dry_run": dry_run})
    else:
        print(f"{'Would remove' if dry_run else 'Removed'} {_amount(doomed)}; {len(items) - len(doomed)} kept")


@app.command("export")
def export_entries(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The bundle to make or add to.", file_okay=False)],
    arch: Annotated[str | None, typer.Option(help="Only this architecture, such as sm_90a.")] = None,
) -> None:
    """Copy every sound entry of this version into a bundle, for DSV4_CUTE_BUNDLES."""
    if arch is not None:
        check_arch(arch)
    sound = [item for item in all_items() if item.state == "ok" and item.entry and arch in (None, _row(item)["arch"])]
    items = list({item.folder.parts[-2:]: item for item in sound}.values())  # a bundle may repeat the cache
    if not items:
        raise RuntimeError("there is nothing to export: run `dsv4-cute warmup MODEL` first")
    entries = [item.entry for item in items if item.entry]
    export(entries, folder)
    print(f"Exported {_amount(items)} to {folder}")
    if unlinked := sum(not entry.toolchain.linked for entry in entries):
        cache.log.warning(
            "%d entries need nvidia-cutlass-dsl to load. To serve without it, build them where cc can link.",
            unlinked,
        )


@app.command()
def build(
    kernels: Annotated[list[str], typer.Argument(metavar="KERNEL...", help="As an error or `cache list` prints them.")],
    arch: Arch = None,
    cuda: Cuda = None,
) -> None:
    """Compile single kernels that no manifest covers."""
    specs = [parse_spec(kernel) for kernel in kernels]
    arch, cuda = resolve_target(arch, cuda, current_gpu())
    with progress_on_stderr() as progress:
        result = build_all(specs, arch, cuda=cuda, progress=progress)
    require_saved(result.entries.values())
    print(f"{len(result.entries) - result.built} found, {result.built} built")
