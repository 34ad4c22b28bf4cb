"""The servers' entry points, which run in every process of a server, whether or not its user asked for us.

They stand outside `dsv4_cute` so that a server without our flag never imports that package: it would start a quarter of
a second later, and any fault in the package would be the server's too. A module here only teaches its server our name,
never raises, and imports `dsv4_cute.integrations` once that name has been chosen, or DSV4_CUTE_OPS is set.
"""

import os

NAME = "dsv4_cute"
TESTED_VERSIONS = {"vllm": "0.35.0", "sglang": "1.0.1"}


def listed_ops() -> str:
    """DSV4_CUTE_OPS, unchecked."""
    return os.environ.get("DSV4_CUTE_OPS", "").strip()


def moved_hooks_message(server: str, cause: BaseException) -> str:
    """For a user who asked for us in a version of "vllm" or "sglang" that lacks something we hook into."""
    from importlib.metadata import version

    return (
        f"{NAME} cannot hook into {server} {version(server)} ({type(cause).__name__}: {cause}). "
        f"It was tested with {server} {TESTED_VERSIONS[server]}: install that version, or choose another MoE backend."
    )
