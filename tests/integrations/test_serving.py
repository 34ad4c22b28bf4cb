"""DSV4_CUTE_OPS as both plug-ins read it. tests/servers/ has what needs a server."""

import dataclasses
from types import SimpleNamespace

import pytest

from _dsv4_cute_plugins import sglang
from dsv4_cute.integrations._serving import OPS, chosen_ops, kernels_of_ops
from dsv4_cute.warming.families import model_kernels
from dsv4_cute.warming.manifest import read_manifest


@pytest.mark.parametrize(
    ("text", "ops"),
    [
        ("", ("experts",)),
        (" ", ("experts",)),
        ("all", ("experts", "indexer", "attention", "mhc", "linear")),
        ("mhc", ("mhc",)),
        ("Linear, experts,linear,", ("experts", "linear")),
    ],
)
def test_a_list_is_read(text, ops, monkeypatch):
    monkeypatch.setenv("DSV4_CUTE_OPS", text)
    assert chosen_ops("vllm", has_flag=True) == ops


@pytest.mark.parametrize("server", ["vllm", "sglang"])
@pytest.mark.parametrize(("text", "name"), [("all,atention", "atention"), ("expert", "expert"), (",", ","), ("1", "1")])
def test_a_misspelt_name_is_an_error(server, text, name, monkeypatch):
    monkeypatch.setenv("DSV4_CUTE_OPS", text)
    with pytest.raises(ValueError, match=f"DSV4_CUTE_OPS must be all, or a list from experts, .* but has '{name}'"):
        chosen_ops(server, has_flag=True)


def test_only_the_experts_need_the_flag(monkeypatch):
    monkeypatch.setenv("DSV4_CUTE_OPS", "attention")
    assert chosen_ops("vllm", has_flag=False) == ("attention",)
    monkeypatch.setenv("DSV4_CUTE_OPS", "all")
    with pytest.raises(ValueError, match="also need --moe-backend dsv4_cute"):
        chosen_ops("vllm", has_flag=False)


@pytest.mark.parametrize("backend", ["dsv4_cute", "triton"])
@pytest.mark.parametrize(
    ("text", "named"), [("experts,indexer", "indexer"), ("mhc,attention", "attention"), ("all", "indexer, attention")]
)
def test_sglangs_entry_point_refuses_what_it_has_no_hook_for(backend, text, named, monkeypatch):
    monkeypatch.setenv("DSV4_CUTE_OPS", text)
    with pytest.raises(ValueError, match=f"for {named}, but in SGLang dsv4_cute takes over only experts, mhc, linear"):
        sglang._after_publish(None, SimpleNamespace(moe_runner_backend=backend), role="tokenizer")


@pytest.mark.parametrize("tp", [1, 4, 8])
def test_the_warmup_command_covers_what_a_rank_loads(tp):
    model = read_manifest("v4-flash")
    rank = dataclasses.replace(model, attention_heads=model.attention_heads // tp, vocabulary=None)
    assert set() < kernels_of_ops(OPS[1:], rank, "sm_90a", 8192) < model_kernels(model, "sm_90a", tp=tp)
