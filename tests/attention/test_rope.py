"""`rope_table`, `norm_rope` and `store_kv`."""

import math

import pytest
import torch

from dsv4_cute import norm_rope, rope_table, store_kv
from testkit.attention import empty_cache, encode, exact_transform, read_entries, write_entries
from testkit.compare import assert_rows_close, assert_same_bits
from testkit.inputs import normal
from tests.attention.support import WILD, WILD_64, turn_of, uneven_entries
from tests.support.guards import Guards

BF16_ROUNDING = 2**-8


@pytest.mark.parametrize(
    ("options", "angles"),
    [({"theta": 10_000}, (3.16228, 0.133352)), ({"theta": 160_000, "yarn_factor": 16}, (0.296978, 0.000568053))],
)
def test_angles_at_position_1000(device, options, angles):
    row = rope_table(1001, **options, device=device)[1000].tolist()
    assert [math.atan2(row[32 + pair], row[pair]) % math.tau for pair in (20, 31)] == pytest.approx(angles, rel=1e-5)


def test_yarn_ramps_from_pair_15_to_25(device):
    row, pairs = rope_table(2, 160_000, yarn_factor=16, device=device)[1].double().cpu(), torch.arange(32).double()
    expected = 160_000 ** (-pairs / 32) * (1 - 15 / 16 * ((pairs - 15) / 10).clamp(0, 1))
    torch.testing.assert_close(torch.atan2(row[32:], row[:32]), expected, rtol=1e-6, atol=0)


def test_the_last_position_under_a_default_type_of_bf16(device):
    torch.set_default_dtype(torch.bfloat16)
    try:
        table = rope_table(2**20, 10_000, device=device)
    finally:
        torch.set_default_dtype(torch.float32)
    assert table.dtype == torch.float32
    assert table[-1, ::32].tolist() == pytest.approx([0.78804, -0.61562], abs=1e-5)


def keywords(names, tokens, width, device):
    choices = {
        "eps": {"eps": 0.5},
        "bf16": {"weight": normal(width, device=device)},
        "fp32": {"weight": normal(width, device=device, dtype=torch.float32)},
        "rope": turn_of(tokens, device),
        "rope32": turn_of(tokens, device, torch.int32),
    }
    return {key: value for name in names.split() for key, value in choices[name].items()}


KEYWORDS = "", "eps", "rope", "eps bf16", "eps fp32 rope32"


@pytest.mark.parametrize("names", KEYWORDS)
@pytest.mark.parametrize("shape", [(5, 512), (5, 64), (3, 7, 128), (9, 1536), (2, 3, 100), (2, 8192)], ids=str)
def test_norm_rope(device, shape, names):
    x, options = normal(*shape, device=device), keywords(names, shape[0], shape[-1], device)
    result = norm_rope(x, **options)
    assert result.dtype == torch.bfloat16
    torch.testing.assert_close(result.double(), exact_transform(x, **options), rtol=1.01 * BF16_ROUNDING, atol=2e-6)


@pytest.mark.parametrize("placement", [{}, {"offset": 1}, {"row_padding": 512}, {"row_padding": 3}], ids=str)
def test_norm_rope_of_views_in_place_at_wild_positions(device, placement):
    guards, positions = Guards(device), torch.tensor([*WILD, *WILD_64, 7], device=device)
    x = guards.copy(normal(len(positions), 1024, device=device), **placement)
    options = keywords("eps bf16 rope", len(x), 1024, device) | {"positions": positions}
    exact = exact_transform(x, **options)
    moved = {name: guards.copy(options[name], **placement) for name in ("weight", "rope", "positions")}
    assert norm_rope(x, **options | moved, out=x) is x
    assert_rows_close(x, exact, BF16_ROUNDING)
    guards.check()


@pytest.mark.parametrize("page", [64, 2, 256, 3])
def test_store_kv_writes_these_bytes_and_no_others(device, page):
    kv = uneven_entries(37, device).bfloat16()
    kv[0], kv[1], kv[2], kv[3, 5], kv[4, 5] = 0, kv[1] * 1e-7, kv[2] * 1e30, 448, 450
    cache, expected = (empty_cache(-(-300 // page), page, device) for _ in range(2))
    slots = torch.randperm(300, device=device)[:37]
    store_kv(cache, kv, slots)
    write_entries(expected, slots, kv)
    assert_rows_close(read_entries(cache, slots), read_entries(expected, slots), 0)
    assert_same_bits(cache, expected)


@pytest.mark.parametrize("names", KEYWORDS[1:])
def test_store_kv_norms_and_turns(device, names):
    kv, options = normal(33, 512, device=device), keywords(names, 33, 512, device)
    cache, slots = empty_cache(1, 64, device), torch.arange(33, dtype=torch.int32, device=device)
    store_kv(cache, kv, slots, **options)
    stored, exact = read_entries(cache, slots), exact_transform(kv, **options)
    assert_rows_close(stored[:, 448:], exact[:, 448:], BF16_ROUNDING)
    torch.testing.assert_close(stored, exact, rtol=1.001 * 2**-4, atol=1e-4)
    # Only a value within fp32's rounding of a tie may take the other code.
    assert (stored != encode(exact)[2]).sum() <= 4


@pytest.mark.parametrize("placement", [{}, {"offset": 1}, {"row_padding": 48}], ids=str)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_store_kv_skips_wild_slots(device, dtype, placement):
    guards, expected = Guards(device), empty_cache(2, 64, device)
    slots = torch.tensor([127, 0, 128, *WILD, *WILD_64 * (dtype == torch.int64)], dtype=dtype, device=device)
    cache = guards.empty((2, 64 * 584), torch.uint8, **placement).view(2, 64, 1, 584)
    kv = guards.copy(normal(len(slots), 512, device=device), **placement)
    kv[2:] = math.nan
    store_kv(cache, kv, guards.copy(slots, **placement))
    write_entries(expected, slots[:2], kv[:2])
    assert_same_bits(cache, expected)
    guards.check()


def test_store_kv_keeps_a_nan_in_its_group(device):
    cache, kv, slots = empty_cache(1, 2, device), normal(2, 512, device=device), torch.arange(2, device=device)
    kv[0, 70] = math.nan
    store_kv(cache, kv, slots)
    assert read_entries(cache, slots).isnan().flatten().nonzero()[:, 0].tolist() == list(range(64, 128))


def test_no_rows(device):
    x, cache = normal(0, 512, device=device), empty_cache(1, 2, device)
    assert norm_rope(x, eps=1e-6, **turn_of(0, device)).shape == (0, 512)
    store_kv(cache, x, torch.arange(0, device=device))
    assert (cache == 0xFF).all()


X, TABLE, TWO = torch.zeros(2, 512, dtype=torch.bfloat16), torch.zeros(4, 64), torch.arange(2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rope_table(0, 1e4, device="cpu"), "length must be from 1"),
        (lambda: rope_table(4.5, 1e4, device="cpu"), "length must be an integer"),
        (lambda: rope_table(4, 1, device="cpu"), "theta must be greater than 1"),
        (lambda: rope_table(4, 1e4, yarn_factor=0.5, device="cpu"), "yarn_factor must be at least 1"),
        (lambda: rope_table(4, 1e4, beta_fast=1, beta_slow=32, device="cpu"), "beta_fast must be at least"),
        (lambda: norm_rope(X.float()), "x must have dtype"),
        (lambda: norm_rope(X[0]), r"x must have shape \(T, D\) or"),
        (lambda: norm_rope(X.repeat(1, 17)), "D from 1 to 8192"),
        (lambda: norm_rope(X, weight=X[0]), "needs eps"),
        (lambda: norm_rope(X, eps=1e-6, weight=X[0, :64]), r"weight must have shape \(512\)"),
        (lambda: norm_rope(X, positions=TWO), "rope is None"),
        (lambda: norm_rope(X, rope=TABLE.bfloat16(), positions=TWO), "rope must have dtype"),
        (lambda: norm_rope(X, rope=TABLE[:0], positions=TWO), "rope must have from 1"),
        (lambda: norm_rope(X[:, :32], rope=TABLE, positions=TWO), "last 64 channels"),
        (lambda: store_kv(torch.zeros(1, 64, 1, 656, dtype=torch.uint8), X, TWO), "584.*but has.*656"),
        (lambda: store_kv(empty_cache(1, 2, "cpu").expand(2**30, -1, -1, -1), X, TWO), "at most 2147483647 slots"),
        (lambda: store_kv(empty_cache(1, 2, "cpu"), X, TWO[:1]), "slots must have shape"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
