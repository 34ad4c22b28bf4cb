"""The expert layer, against a float64 layer that is computed expert by expert from the quantized weights."""

import random

import pytest
import torch

from dsv4_cute import Experts, Mxfp4Tensor, SwiGLU, jit, moe_workspace_bytes, pack_weights, run_moe
from dsv4_cute.jit.runtime import recording
from dsv4_cute.ops.moe.launch import moe_kernels
from dsv4_cute.ops.moe.one_token import plan_one_token
from dsv4_cute.ops.quantize.reference import quantize_mxfp4
from testkit.compare import assert_same_bits
from testkit.gemm import exact_values
from tests.moe.layers import EACH_PATH, MODES, V4, Layer, draw, make_layer, poisoned_workspace
from tests.support.graphs import capture


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("tokens", [1, 7, 129])
def test_matches_float64(device, mode, tokens):
    layer = make_layer(device, mode)
    routed = draw(layer, tokens)
    out = run_moe(routed[0], layer.experts, *routed[1:])
    assert out.dtype == torch.bfloat16
    layer.check(out, *routed)


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("tokens", EACH_PATH)
def test_biases_and_another_activation(device, mode, tokens):
    layer = make_layer(device, mode, swiglu=SwiGLU(7.0, 1.702, 1.0), bias=True)
    routed = draw(layer, tokens, everywhere=6)
    layer.check(run_moe(routed[0], layer.experts, *routed[1:]), *routed)


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("tokens", EACH_PATH)
@pytest.mark.parametrize(("dtype", "weight_type"), [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)])
def test_16_bit_types(device, mode, tokens, dtype, weight_type):
    layer = make_layer(device, mode)
    x, ids, weights = draw(layer, tokens)
    out = run_moe(x.to(dtype), layer.experts, ids, weights.to(weight_type))
    assert out.dtype == dtype
    layer.check(out, x.to(dtype), ids, weights.to(weight_type))


@pytest.mark.parametrize("tokens", EACH_PATH)
def test_fp16_rows_may_have_activations_beyond_fp16(device, tokens):
    layer = make_layer(device, "mxfp4", swiglu=SwiGLU())
    x, ids, weights = draw(layer, tokens)
    routed = (x * 128).half(), ids, weights * 2**-12
    layer.check(run_moe(routed[0], layer.experts, *routed[1:]), *routed)


@pytest.mark.parametrize(
    ("mode", "count", "hidden", "intermediate"),
    [("nvfp4", 70, 16, 48), ("nvfp4", 3, 2320, 16), ("mxfp4", 1024, 32, 32), ("mxfp4-fp8", 70, 160, 32)]
    + [(mode, 9, 1184, 2208) for mode in MODES[1:]],
)
def test_every_count_of_few_tokens_and_choices(cuda, mode, count, hidden, intermediate):
    layer = make_layer(cuda, mode, count, hidden, intermediate, bias=True)
    for tokens, top_k in [*((tokens, 9 - tokens) for tokens in range(1, 9)), (8, 8), (8, 9), (9, 8)]:
        x, ids, weights = draw(layer, tokens, top_k, everywhere=count + 1)
        ids[-1, -1] = count - 1
        out = run_moe(x, layer.experts, ids, weights, workspace=poisoned_workspace(layer.experts, tokens, top_k))
        layer.check(out, x, ids, weights)


@pytest.mark.parametrize("mode", MODES)
def test_64_slots_with_an_expert_each(cuda, mode):
    layer = make_layer(cuda, mode, count=70, hidden=160, intermediate=224)
    x, _, weights = draw(layer, 8, top_k=8)
    ids = torch.randperm(70, device=cuda)[:64].view(8, 8)
    layer.check(run_moe(x, layer.experts, ids, weights), x, ids, weights)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("more", [0, 18])
def test_dropped_slots_add_exactly_zero(device, mode, more):
    layer = make_layer(device, mode, count=2)
    x = draw(layer, 3 + more)[0]
    choices = [[2, -1], [0, 1]] + [[-1, -1]] * (1 + more)
    ids = torch.tensor(choices, device=device)
    weights = torch.tensor([[0.5, torch.nan], [torch.nan, torch.inf]] + [[torch.nan] * 2] * (1 + more), device=device)
    expert_map = torch.tensor([-1, -1, 0, 1], device=device)
    out = run_moe(x, layer.experts, ids, weights, expert_map=expert_map)
    layer.check(out[:1], x[:1], torch.tensor([[0]]), weights[:1, :1])
    assert_same_bits(out[1:], torch.zeros_like(x[1:]))
    assert ids.tolist() == choices


@pytest.mark.parametrize(
    ("ids", "dtype"), [([4, 2**31 - 1], torch.int32), ([-(2**31), -1], torch.int32), ([2**32, 1 - 2**32], torch.int64)]
)
@pytest.mark.parametrize("tokens", [1, 21])
def test_ids_out_of_range_give_a_zero_row(device, ids, dtype, tokens):
    layer = make_layer(device, "mxfp4")
    x, _, weights = draw(layer, tokens, top_k=2)
    out = run_moe(x, layer.experts, torch.tensor([ids] * tokens, dtype=dtype, device=device), weights)
    assert_same_bits(out, torch.zeros_like(x))


@pytest.mark.parametrize("tokens", EACH_PATH)
def test_an_empty_map_drops_every_slot(device, tokens):
    layer = make_layer(device, "mxfp4")
    x, ids, weights = draw(layer, tokens)
    assert_same_bits(run_moe(x, layer.experts, ids, weights, expert_map=ids.new_empty(0)), torch.zeros_like(x))


def test_no_tokens(device):
    layer = make_layer(device, "mxfp4")
    x, ids, weights = draw(layer, 0)
    assert run_moe(x, layer.experts, ids, weights).shape == (0, 256)


@pytest.mark.parametrize("intermediate", [96, 160, 288])
@pytest.mark.parametrize("tokens", EACH_PATH)
def test_shards_sum_to_the_whole_layer(device, intermediate, tokens):
    gate, up = (quantize_mxfp4(torch.randn(3, 4 * intermediate, 256, device=device) / 16) for _ in range(2))
    down = quantize_mxfp4(torch.randn(3, 256, 4 * intermediate, device=device) / 16)

    def shard(start, stop):
        fields = zip((gate.codes, gate.scales), (up.codes, up.scales), strict=True)
        joined = (torch.cat([half.view(torch.uint8)[:, start:stop] for half in halves], 1) for halves in fields)
        columns = Mxfp4Tensor(down.codes[..., start // 2 : stop // 2], down.scales[..., start // 32 : stop // 32])
        return Experts(pack_weights(Mxfp4Tensor(*joined)), pack_weights(columns), V4)

    values = torch.cat([exact_values(gate), exact_values(up)], 1), exact_values(down)
    whole = Layer(shard(0, 4 * intermediate), *values, (None, None))
    x, ids, weights = draw(whole, tokens)
    shards = [shard(rank * intermediate, (rank + 1) * intermediate) for rank in range(4)]
    whole.check(sum(run_moe(x, experts, ids, weights).float() for experts in shards), x, ids, weights)
    whole.check(run_moe(x, whole.experts, ids, weights), x, ids, weights)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("tokens", EACH_PATH)
def test_nan_stays_in_its_row(device, mode, tokens):
    layer = make_layer(device, mode)
    x, ids, weights = draw(layer, tokens, everywhere=6)
    row = tokens // 2
    ids[row, 0] = 1
    clean = run_moe(x, layer.experts, ids, weights)
    bad_x, bad_weights = x.clone(), weights.clone()
    bad_x[row, 200], bad_weights[row, 0] = torch.nan, torch.nan
    for rows, shares in (bad_x, weights), (x, bad_weights):
        out = run_moe(rows, layer.experts, ids, shares, workspace=poisoned_workspace(layer.experts, tokens, 3))
        assert out[row].isnan().all()
        out[row] = clean[row]
        assert_same_bits(out, clean)


@pytest.mark.parametrize("tokens", EACH_PATH)
def test_out_may_be_x(device, tokens):
    layer = make_layer(device, "mxfp4")
    x, ids, weights = draw(layer, tokens, everywhere=6)
    expected = run_moe(x, layer.experts, ids, weights)
    assert run_moe(x, layer.experts, ids, weights, out=x) is x
    assert_same_bits(x, expected)


def test_inputs_that_require_grad(device):
    layer = make_layer(device, "mxfp4")
    x, ids, weights = draw(layer, 3)
    out = run_moe(x.requires_grad_(), layer.experts, ids, weights.requires_grad_())
    assert not out.requires_grad
    layer.check(out, x.detach(), ids, weights.detach())


def scattered(tensor, choice):
    """The same values in a view with a random offset and strides, and the buffer behind it."""
    offset, step, gap = choice.choice([0, 1, 8]), choice.choice([1, 1, 2]), choice.choice([0, 3, 8])
    strides = (tensor.shape[-1] * step + gap, step)[-tensor.dim() :]
    buffer = tensor.new_full((offset + len(tensor) * strides[0] + 8,), 77)
    return buffer.as_strided(tensor.shape, strides, offset).copy_(tensor), buffer


@pytest.mark.parametrize("seed", range(16))
def test_views_garbage_and_guards(device, seed):
    choice = random.Random(seed)
    layer = make_layer(device, MODES[seed // 4])
    tokens, top_k = choice.choice([1, 2, 17, 140]), choice.choice([1, 2, 6, 9])
    x, ids, weights = draw(layer, tokens, top_k, everywhere=11)
    ids = (ids - 1).to(choice.choice([torch.int32, torch.int64]))
    expert_map = torch.tensor([3, -1, 0, 4, 2, -7, 1, 2**31 - 1], dtype=choice.choice([torch.int32, torch.int64]))
    expert_map = scattered(expert_map.to(device), choice)[0] if seed % 2 else None
    out, around_out = scattered(torch.full_like(x, torch.nan), choice)
    around_workspace = poisoned_workspace(layer.experts, tokens, top_k, spare=512 + seed)
    workspace = around_workspace[256 + seed : -256]

    views = [scattered(tensor, choice)[0] for tensor in (x, ids, weights)]
    run_moe(views[0], layer.experts, *views[1:], expert_map=expert_map, out=out, workspace=workspace)
    layer.check(out, x, ids, weights, expert_map)
    out.fill_(77)
    workspace.fill_(0xFF)
    assert (around_out == 77).all()
    assert (around_workspace == 0xFF).all()


def test_strided_workspace(device):
    layer = make_layer(device, "mxfp4")
    routed = draw(layer, 5)
    pairs = poisoned_workspace(layer.experts, 5, 3)[:, None].repeat(1, 2)
    layer.check(run_moe(routed[0], layer.experts, *routed[1:], workspace=pairs[:, 0]), *routed)
    assert (pairs[:, 1] == 0xFF).all()


@pytest.mark.parametrize("mode", MODES[1:3])
def test_workspace_grows_with_slots_and_not_with_experts(mode):
    few, many = (make_layer(torch.device("cpu"), mode, count, 32, 32).experts for count in (1, 64))
    assert moe_workspace_bytes(many, 8192, 6) == moe_workspace_bytes(few, 8192, 6)
    assert moe_workspace_bytes(many, 8192, 6) <= 8192 * 6 * (2 * 32 + 2 * 32 + 8) + 2048
    sizes = [moe_workspace_bytes(many, tokens, 6) for tokens in range(300)]
    assert sizes == sorted(sizes)


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("tokens", [1, 8, 64, 1000, 16384])
def test_384_experts_with_one_taking_half(cuda, mode, tokens):
    layer = make_layer(cuda, mode, count=384, hidden=128, intermediate=128)
    x, ids, weights = draw(layer, tokens, top_k=6)
    ids[:, ::2] = 200
    first = run_moe(x, layer.experts, ids, weights)
    layer.check(first, x, ids, weights)
    differences = sum((run_moe(x, layer.experts, ids, weights) != first).sum() for _ in range(100))
    assert differences == 0


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("tokens", [1, 8, 9, 700])
def test_a_tensor_parallel_rank_of_flash(cuda, mode, tokens):
    layer = make_layer(cuda, mode, count=8, hidden=4096, intermediate=256)
    routed = draw(layer, tokens, top_k=6)
    layer.check(run_moe(routed[0], layer.experts, *routed[1:]), *routed)


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("tokens", [1, 4, 21])
def test_a_graph_keeps_its_memory(cuda, mode, tokens):
    layer = make_layer(cuda, mode)
    x, ids, weights = routed = draw(layer, tokens)
    replay, out = capture(lambda: run_moe(x, layer.experts, ids, weights))
    large = draw(layer, 4096)
    layer.check(run_moe(large[0], layer.experts, *large[1:]), *large)
    bystanders = [
        torch.full((2**power,), 7, device=cuda, dtype=torch.uint8) for power in range(8, 25) for _ in range(3)
    ]
    for tensor, fresh in zip(routed, draw(layer, tokens, everywhere=6), strict=True):
        tensor.copy_(fresh)
    replay()
    assert_same_bits(out, run_moe(x, layer.experts, ids, weights))
    assert all((tensor == 7).all() for tensor in bystanders)


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("tokens", [1, 8, 9, 200])
def test_back_to_back_layers_share_a_workspace(cuda, mode, tokens):
    """Each launch starts before the last has ended, so one that touched memory too early would change the result."""
    layer = make_layer(cuda, mode)
    x = draw(layer, tokens)[0]
    routings = [draw(layer, tokens, everywhere=5)[1:] for _ in range(12)]
    workspace = poisoned_workspace(layer.experts, tokens, 3)

    def chain(after_each):
        y = x.clone()
        for ids, weights in routings:
            run_moe(y, layer.experts, ids, weights, out=y, workspace=workspace)
            after_each()
        return y

    expected = chain(torch.cuda.synchronize)
    replay, out = capture(lambda: chain(lambda: None))
    for _ in range(20):
        replay()
        assert_same_bits(out, expected)


def test_two_streams(cuda):
    layer = make_layer(cuda, "mxfp4")
    inputs = [draw(layer, tokens) for tokens in (3, 300)]
    expected = [run_moe(x, layer.experts, ids, weights) for x, ids, weights in inputs]
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for turn in range(40):
        with torch.cuda.stream(streams[turn % 2]):
            x, ids, weights = inputs[turn % 2]
            results.append(run_moe(x, layer.experts, ids, weights))
    torch.cuda.synchronize()
    for turn, result in enumerate(results):
        assert_same_bits(result, expected[turn % 2])


@pytest.mark.parametrize("mode", MODES[1:])
def test_rows_past_2_to_the_31_elements(cuda, mode):
    layer = make_layer(cuda, mode, count=8, hidden=4096, intermediate=256)
    x, ids, weights = draw(layer, 2**14 + 64, top_k=32)
    ids[-8:] = 7  # their rows come last
    out = run_moe(x, layer.experts, ids, weights)
    for tokens in slice(8), slice(-16, None):
        layer.check(out[tokens], x[tokens], ids[tokens], weights[tokens])
    del out
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        (
            "x",
            lambda x: x.float(),
            TypeError,
            "x must have dtype torch.bfloat16 or torch.float16, but has torch.float32",
        ),
        ("x", lambda x: x[:, :128], ValueError, r"x must have shape \(tokens, 256\), but has \(5, 128\)"),
        ("x", lambda x: x.to("meta"), ValueError, "x must be on cpu, but is on meta"),
        ("experts", lambda experts: experts.down, TypeError, "experts must be an Experts, but is a PackedWeights"),
        ("topk_ids", lambda ids: ids[:4], ValueError, r"topk_ids must have shape \(5, top_k\), but has \(4, 3\)"),
        ("topk_ids", lambda ids: ids.float(), TypeError, "topk_ids must have dtype torch.int32 or torch.int64"),
        ("topk_ids", lambda ids: ids[:, :0], ValueError, "topk_ids must have 1 to 256 columns, but has 0"),
        ("topk_ids", lambda ids: ids.repeat(1, 86), ValueError, "topk_ids must have 1 to 256 columns, but has 258"),
        ("topk_weights", lambda weights: weights[:, :2], ValueError, r"topk_weights must have shape \(5, 3\)"),
        ("expert_map", lambda _: [0, 1], TypeError, "expert_map must be a tensor, but is a list"),
        ("out", lambda _: torch.empty(5, 256), TypeError, "out must have dtype torch.bfloat16"),
        ("workspace", lambda _: torch.empty(10**6), TypeError, "workspace must have dtype torch.uint8"),
        ("workspace", lambda _: torch.empty(9, dtype=torch.uint8), ValueError, r"\(experts, 5, 3\) = \d+ bytes, but"),
    ],
)
def test_bad_arguments(name, spoil, error, message):
    layer = make_layer(torch.device("cpu"), "mxfp4")
    arguments = dict(zip(("x", "topk_ids", "topk_weights"), draw(layer, 5), strict=True), experts=layer.experts)
    with pytest.raises(error, match=message):
        run_moe(**arguments | {name: spoil(arguments.get(name))})


def test_bad_experts():
    bf16, fp8 = (make_layer(torch.device("cpu"), mode).experts for mode in MODES[1:3])
    with pytest.raises(ValueError, match=r"down must have shape \(E, H, I\) = \(4, 256, 160\) .* has \(4, 320, 256\)"):
        Experts(bf16.gate_up, bf16.gate_up, V4)
    with pytest.raises(ValueError, match="down must have compute='bf16' like gate_up, but has 'fp8'"):
        Experts(bf16.gate_up, fp8.down, V4)
    with pytest.raises(ValueError, match="down must be mxfp4 like gate_up, but is nvfp4"):
        Experts(bf16.gate_up, make_layer(torch.device("cpu"), "nvfp4").experts.down, V4)
    with pytest.raises(ValueError, match="down must be on cpu like gate_up, but is on meta"):
        Experts(bf16.gate_up, bf16.down.to("meta"), V4)
    with pytest.raises(TypeError, match="swiglu must be a SwiGLU, but is a float"):
        Experts(bf16.gate_up, bf16.down, 10.0)
    with pytest.raises(ValueError, match="tokens must not be negative, but is -1"):
        moe_workspace_bytes(bf16, -1, 6)
    with pytest.raises(TypeError, match="top_k must be an int, but is a float"):
        moe_workspace_bytes(bf16, 1, 6.0)


@pytest.mark.parametrize("tokens", EACH_PATH)
def test_one_expert_from_matrices(device, tokens):
    """The shared expert is packed from (N, K) weights."""
    quantized = [quantize_mxfp4(torch.randn(shape, device=device) / 16) for shape in [(320, 256), (256, 160)]]
    experts = Experts(*map(pack_weights, quantized), SwiGLU())
    layer = Layer(experts, *(exact_values(each)[None] for each in quantized), (None, None))
    routed = draw(layer, tokens, top_k=1)
    layer.check(run_moe(routed[0], experts, *routed[1:]), *routed)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("arch", ["sm_90a", "sm_120a"])
def test_few_launches_of_listed_kernels(mode, arch):
    experts = make_layer(torch.device("cpu"), mode).experts.to("meta")
    for tokens in 1, 2, 3, 8, 9, 128, 129, 8191:
        with recording(jit.Gpu(arch, 132)) as launches:
            x, ids, weights = draw(Layer(experts, None, None, ()), tokens)
            run_moe(x, experts, ids, weights)
        extra = 0 if not mode.endswith("fast") or tokens < 128 else 1 if tokens < 257 else 2  # to give rows one scale
        assert len(launches) == (2 if tokens <= (2 if "fp8" in mode else 8) else 4 + extra)
        assert {spec for spec, _ in launches} <= moe_kernels(arch, mode[:5], experts.compute, 256, tokens)


@pytest.mark.parametrize("mode", MODES[1:])
def test_compiles_to_one_graph(device, mode):
    layer = make_layer(device, mode)
    expert_map = torch.tensor([-1, 3, 2, 1, 0], device=device)
    workspace = poisoned_workspace(layer.experts, 9, 3)

    def twice(x, ids, weights):
        y = run_moe(x, layer.experts, ids, weights)
        return run_moe(y, layer.experts, ids, weights, expert_map=expert_map, out=y, workspace=workspace)

    torch.compiler.reset()
    backend = "inductor" if device.type != "cpu" and mode == "mxfp4" else "aot_eager"
    compiled = torch.compile(twice, fullgraph=True, backend=backend)
    for tokens in 5, 9:  # the second call makes the token count symbolic
        routed = draw(layer, tokens)
        assert_same_bits(compiled(*routed), twice(*routed))


@pytest.mark.parametrize("in_order", [False, True])
def test_one_tokens_kernels_fit_shared_memory_or_stand_aside(in_order):
    gpu = jit.Gpu("sm_90a", 132)

    def plan(hidden, intermediate):
        shapes = (8, intermediate // 32, hidden // 128, 0), (8, hidden // 64, intermediate // 128, 0)
        return plan_one_token(gpu, "nvfp4", torch.bfloat16, 8, in_order, *shapes)

    assert plan(7168, 3072) and not plan(2**17, 128) and not plan(128, 2**14)
    for launches in filter(None, (plan(h, i) for h in range(128, 2**17, 4096) for i in range(128, 2**14, 256))):
        assert all(launch.arguments["shared_bytes"] <= gpu.shared_bytes for launch in launches)
