import pytest
import torch

from tools.dry_run import H100
from tools.fake_gpu import fake_gpu


@pytest.fixture
def x():
    with fake_gpu(H100):
        yield torch.randn(4, 8, device="cuda", generator=torch.Generator("cuda").manual_seed(1))


def test_cuda_means_meta(x):
    cpu = torch.ones(2)
    assert torch.cuda.is_available()
    assert {t.device.type for t in (x, cpu.cuda(), cpu.to("cuda:0"), torch.tensor([1], device="cuda"))} == {"meta"}
    assert torch.nn.Linear(2, 2).to("cuda").weight.is_meta
    assert cpu.sum().item() == 2


def test_values_read_as_zeros(x):
    assert (x.sum().item(), int(x.argmax()), f"{x.max():.1f}", x[0, :2].tolist()) == (0.0, 0, "0.0", [0.0, 0.0])
    assert torch.equal(x.to(torch.bfloat16).cpu(), torch.zeros(4, 8, dtype=torch.bfloat16))
    assert torch.equal(torch.ones(4, 8).copy_(x), torch.zeros(4, 8))


def test_checks_find_nothing_wrong(x):
    assert (x > 0).all()
    assert not x.isnan().any()
    assert torch.equal(x, x + 1)
    assert torch.allclose(x, x + 1)
    assert len(x.nonzero()) == 0


def test_operations_whose_shape_depends_on_values(x):
    ids = torch.randint(5, (7,), device="cuda")
    assert torch.bincount(ids, minlength=5).shape == (5,)
    assert ids.unique().is_meta
    assert x[x > 0].shape == (32,)
    assert x[torch.tensor([True, False, True, False])].shape == (2, 8)
    assert ids.repeat_interleave(ids, output_size=9).shape == (9,)
    x[x > 0] = 1
    x[x[:, 0] > 0] = x[x[:, 0] > 0]


def test_a_read_during_capture_is_an_error(x):
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="waits for the GPU"):
        x.sum().item()


def test_addresses_keep_their_alignment(x):
    assert (x.data_ptr() % 16, x[0, 1:].data_ptr() % 16) == (0, 4)
