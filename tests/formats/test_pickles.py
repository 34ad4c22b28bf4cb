import gzip
import io
import pickle

import pytest
import torch

from dsv4_cute import Experts, MoeLayer, PackedWeights, SwiGLU, run_moe
from dsv4_cute.formats import packed as packing
from testkit.compare import assert_same_bits
from testkit.gemm import exact_values
from tests.formats import released
from tests.support.packed import assert_same_packing, each_kind, random_experts

each_released_kind = pytest.mark.parametrize("kind", released.KINDS, ids="-".join)


def torch_load(data):
    with torch.serialization.safe_globals([Experts, PackedWeights, SwiGLU]):
        return torch.load(io.BytesIO(data), weights_only=True)


def torch_dumps(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def load_released(name="pickle"):
    loads = {"pickle": pickle.loads, "torch_save": torch_load}[name]
    return loads(gzip.decompress(released.FILES[name].read_bytes()))


def edit_states(monkeypatch, edit):
    """Have each pickled state pass through `edit` as it is loaded."""
    original = PackedWeights.__setstate__
    monkeypatch.setattr(PackedWeights, "__setstate__", lambda self, state: original(self, edit(state)))


@each_released_kind
@pytest.mark.parametrize("name", released.FILES)
def test_what_the_first_release_stored_has_the_same_bytes_and_values(name, kind):
    """It also fails when a layout changes. Then raise its revision, and convert the old one on loading."""
    (matrix, experts), fresh = load_released(name)[kind], released.stored_objects(*kind)
    assert_same_packing(matrix, fresh[0])
    assert_same_packing(experts, fresh[1])
    assert (matrix.shape, matrix.compute, experts.swiglu) == (released.MATRIX, kind[1], SwiGLU(7.0, 1.702, 1.0))
    assert torch.equal(matrix.dequantize(torch.float64), exact_values(released.source(kind[0], released.MATRIX)))


@pytest.mark.parametrize("kind", released.KINDS[:3], ids="-".join)
def test_what_the_first_release_stored_runs(device, kind):
    x = torch.randn(9, 32, device=device, dtype=torch.bfloat16)
    topk_weights, topk_ids = torch.rand(9, 2, device=device).topk(2)
    stored, fresh = load_released()[kind][1], released.stored_objects(*kind)[1]
    expected = run_moe(x, fresh.to(device), topk_ids, topk_weights)
    assert_same_bits(run_moe(x, stored.to(device), topk_ids, topk_weights), expected)


@each_released_kind
def test_a_pickle_without_a_mark_is_the_first_revision(monkeypatch, kind):
    edit_states(monkeypatch, lambda state: {name: state[name] for name in state if name != "_version"})
    assert_same_packing(load_released()[kind][1], released.stored_objects(*kind)[1])


@each_kind
@pytest.mark.parametrize(("dumps", "loads"), [(pickle.dumps, pickle.loads), (torch_dumps, torch_load)])
def test_round_trip(kind, dumps, loads):
    experts = random_experts(kind, "cpu")
    loaded = loads(dumps(experts))
    assert (loaded.compute, loaded.down.shape, loaded.swiglu) == (kind[1], experts.down.shape, experts.swiglu)
    assert_same_packing(loaded, experts)


def test_a_layer_is_pickled_with_its_experts():
    layer = MoeLayer(random_experts(("nvfp4", "bf16"), "cpu"))
    assert_same_packing(pickle.loads(pickle.dumps(layer)).experts, layer.experts)


@each_released_kind
def test_a_release_that_numbers_its_kinds_otherwise_reads_the_same_values(monkeypatch, kind):
    stored = pickle.dumps(released.stored_objects(*kind)[0])
    monkeypatch.setattr(packing, "_KINDS", packing._KINDS[1:] + packing._KINDS[:1])
    for matrix in pickle.loads(stored), load_released()[kind][0]:
        # `to` goes by the kind's number, as a compiled call does.
        values = matrix.to("cpu").dequantize(torch.float64)
        assert torch.equal(values, exact_values(released.source(kind[0], released.MATRIX)))


@pytest.mark.parametrize("change", [{"revision": 2}, {"layout": "mxfp4_fp8"}, {"layout": "new"}, {"compute": "fp6"}])
def test_a_pickle_from_a_release_with_another_layout_is_refused(monkeypatch, change):
    stored = pickle.dumps(random_experts(("mxfp4", "bf16"), "cpu"))
    edit_states(monkeypatch, lambda state: state | change)
    with pytest.raises(ValueError, match=f"{next(iter(change.values()))}.*pack them again"):
        pickle.loads(stored)


def test_a_release_that_changes_a_layout_refuses_the_first_releases_pickle(monkeypatch):
    monkeypatch.setitem(packing._REVISIONS, "mxfp4_fp8", 2)
    with pytest.raises(ValueError, match="revision 1 of layout 'mxfp4_fp8'"):
        load_released()
