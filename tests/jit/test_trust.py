"""DSV4_CUTE_TRUST_GROUP, on a warm cache whose modes are changed as Kubernetes' fsGroup changes them at each mount."""

import grp
import os
import subprocess
from unittest import mock

import pytest

from dsv4_cute.jit import cache, kernel_spec

SPEC, OTHER = (kernel_spec("quantize.swizzle.Swizzle", inverse=False, scale_bytes=size) for size in (1, 2))


def is_hit(spec=SPEC):
    return isinstance(cache.find(spec, "sm_90a", 13), cache.Entry)


@pytest.fixture
def mounted(stand_in_compiler, empty_cache, monkeypatch):
    cache.obtain(SPEC, "sm_90a", 13)
    subprocess.run(["chmod", "-R", "g+rwX", empty_cache], check=True)
    monkeypatch.setattr(grp, "getgrgid", mock.Mock(side_effect=KeyError))  # so it is no user's private group
    return empty_cache


@pytest.mark.parametrize("variable", ["DSV4_CUTE_CACHE_DIR", "DSV4_CUTE_BUNDLES"])
def test_the_warning_names_the_variable_that_makes_it_a_hit(mounted, monkeypatch, caplog, variable):
    monkeypatch.setenv("DSV4_CUTE_CACHE_DIR", str(mounted.with_name("unused")))
    monkeypatch.setenv(variable, str(mounted))
    monkeypatch.setenv("DSV4_CUTE_TRUST_GROUP", "0")
    assert not is_hit() and "DSV4_CUTE_TRUST_GROUP=1" in caplog.text
    monkeypatch.setenv("DSV4_CUTE_TRUST_GROUP", "1")
    assert is_hit()


def test_members_of_a_supplementary_group_share_the_cache(mounted, monkeypatch):
    monkeypatch.setattr(os, "getgroups", lambda: [mounted.stat().st_gid])
    monkeypatch.setattr(os, "getegid", lambda: 12345)
    monkeypatch.setenv("DSV4_CUTE_TRUST_GROUP", "1")
    assert not cache.is_unsaved(cache.obtain(OTHER, "sm_90a", 13)[0])
    if os.geteuid() == 0:  # root's files are trusted anyway
        subprocess.run(["chown", "-R", "54321", mounted], check=True)
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert is_hit() and is_hit(OTHER)
    mounted.chmod(0o750)
    assert "belongs to another user" in cache.find(SPEC, "sm_90a", 13)


def test_another_group_is_not_trusted(mounted, monkeypatch, caplog):
    monkeypatch.setattr(os, "getgroups", list)
    monkeypatch.setattr(os, "getegid", lambda: 12345)
    monkeypatch.setenv("DSV4_CUTE_TRUST_GROUP", "1")
    assert not is_hit() and "other users can write" in caplog.text and "TRUST_GROUP" not in caplog.text


@pytest.mark.parametrize("pattern", ["", "[0-9a-f]*", "*/cu*", "*/*/entry.json", "*/*/kernel.so"])
def test_what_everybody_can_write_to_is_never_trusted(mounted, monkeypatch, caplog, pattern):
    (next(mounted.glob(pattern)) if pattern else mounted).chmod(0o777)
    monkeypatch.setenv("DSV4_CUTE_TRUST_GROUP", "1")
    assert not is_hit() and "other users can write" in caplog.text and "TRUST_GROUP" not in caplog.text
