"""Entries are executable code, so they are loaded only from files that no stranger could have written."""

import grp
import os
import pwd
import stat
from pathlib import Path

from dsv4_cute.jit.environment import is_set


def distrust(path: Path, root: Path, *, any_owner: bool) -> str | None:
    """Why code may not come from `path`, in the store at `root`; None if it may, or if there is no such path."""
    try:
        status, root_status = path.stat(), root.stat()
        writable = not os.statvfs(path).f_flag & os.ST_RDONLY
    except OSError:
        return None
    everybody_may_write = writable and status.st_mode & stat.S_IWOTH
    # The root's mode counts too: whoever may write there can replace all that lies below.
    shared_with_own_group = (
        status.st_gid in (os.getegid(), *os.getgroups())
        and (status.st_mode | root_status.st_mode) & stat.S_IWGRP
        and not everybody_may_write
    )
    if shared_with_own_group and is_set("DSV4_CUTE_TRUST_GROUP"):
        return None
    if not any_owner and status.st_uid not in (0, os.geteuid()):
        cause, remedy = f"{path} belongs to another user", "name it in DSV4_CUTE_BUNDLES"
    elif everybody_may_write or (writable and status.st_mode & stat.S_IWGRP and not _group_is_private(status)):
        cause, remedy = f"other users can write to {path}", f"run `chmod -R go-w {root}`"
    else:
        return None
    if shared_with_own_group:
        remedy += f", or set DSV4_CUTE_TRUST_GROUP=1 if you trust all of group {status.st_gid}"
    return f"{cause} (to use it, {remedy})"


def _group_is_private(status: os.stat_result) -> bool:
    """Many systems give each user a group of their own, and a umask of 002."""
    try:
        group, owner = grp.getgrgid(status.st_gid), pwd.getpwuid(status.st_uid).pw_name
    except KeyError:
        return False
    # Container platforms run arbitrary users in root's group.
    return status.st_gid != 0 and group.gr_name == owner and set(group.gr_mem) <= {owner}
