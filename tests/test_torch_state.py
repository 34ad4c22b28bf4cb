"""No state of torch's changes the result of a public function or makes it raise, and torch learns what each one does.

A new public name fails `test_every_public_name_has_a_call` until it is called in tests/support/public_calls.py.
"""

import contextlib
import inspect
import itertools
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dsv4_cute
from dsv4_cute import jit
from dsv4_cute.jit.runtime import recording
from dsv4_cute.torch_state import plain_torch
from testkit.compare import assert_same_bits
from testkit.gemm import ones
from tests.support.packed import random_experts, routed_tokens
from tests.support.public_calls import FUNCTIONS, MODEL, Call, record_public_calls, tensors_in
from tests.support.ranks import process_group

each_name = pytest.mark.parametrize("name", FUNCTIONS)
# These copy values at load time, which nobody takes for a step of a forward pass.
PACKING = {"pack_weights", "PackedWeights.update", "MoeLayer.load_state_dict"}
LOST_GRADIENT = "no backward pass"
# From a call's arguments, the rows of its result that may hold anything.
UNSPECIFIED_ROWS = {
    "run_moe_masked": lambda x, counts, **_: torch.arange(x.shape[1], device=x.device) >= counts[:, None],
    "compress_kv": lambda ape, positions, **_: (positions + 1) % len(ape) != 0,
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def calls(request, tmp_path_factory):
    """By name, calls on one device. Copy one before running it, since it may write to its arguments."""
    device, folder = torch.empty(0, device=request.param).device, tmp_path_factory.mktemp("calls")
    torch.manual_seed(0)
    with process_group(0, 1, device, folder):
        recorded = record_public_calls(device, folder)
        yield {name: [with_out(group[0]), *group] if takes_out(name) else group for name, group in recorded.items()}


def takes_out(name):
    return "out" in inspect.signature(FUNCTIONS[name]).parameters


def with_out(call):
    """Every other column of a wider tensor, so that on a GPU too torch has to copy into it."""
    result = call.copied().run()
    wide = result.new_zeros(*result.shape, 2)
    return Call(call.name, call.arguments | {"out": wide[..., 0]})


def outcome(call, result):
    """The tensors of the result, and of the arguments afterwards, as far as their content is specified."""
    if call.name in UNSPECIFIED_ROWS:
        result = result.masked_fill(UNSPECIFIED_ROWS[call.name](**call.arguments)[..., None], 0)
    return tensors_in([result, call.arguments | {"out": None, "workspace": None}])


def plain_outcome(call):
    call = call.copied()
    return outcome(call, call.run())


def assert_same_outcome(actual, expected):
    for have, want in zip(actual, expected, strict=True):
        assert have.device == want.device
        assert_same_bits(have.detach(), want)


@contextlib.contextmanager
def setting(get, put, value):
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)


@contextlib.contextmanager
def autocast(dtype):
    with torch.autocast("cpu", dtype), torch.autocast("cuda", dtype, enabled=torch.backends.cuda.is_built()):
        yield


class CpuWithBf16Units(TorchDispatchMode):
    """Rounds the operands of fp32 products as oneDNN does when it may, so that the test does not depend on the CPU."""

    PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "matmul", "linear", "einsum")

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in self.PRODUCTS and torch.backends.mkldnn.matmul.fp32_precision == "bf16":
            args = [self.rounded(value) for value in args]
        return op(*args, **(kwargs or {}))

    def rounded(self, value):
        if isinstance(value, list):
            return [self.rounded(each) for each in value]
        is_fp32 = isinstance(value, torch.Tensor) and value.is_cpu and value.dtype == torch.float32
        return value.bfloat16().float() if is_fp32 else value


@contextlib.contextmanager
def low_precision_products():
    with setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"), CpuWithBf16Units():
        yield
        assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"


STATES = {
    # Without a GPU, a tensor that is made on the default device raises.
    "default device cuda": lambda: torch.device("cuda"),
    "default device meta": lambda: torch.device("meta"),
    "default dtype bf16": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.bfloat16),
    "default dtype float64": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "autocast to fp16": lambda: autocast(torch.float16),
    "autocast to bf16": lambda: autocast(torch.bfloat16),
    # It also fills every `torch.empty` with NaN, which shows any value that is used before it is written.
    "deterministic": lambda: setting(
        torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True
    ),
    "low-precision fp32 products": low_precision_products,
    "no_grad": torch.no_grad,
    "inference mode": torch.inference_mode,
}


def test_every_public_name_has_a_call(calls):
    assert [part for part, shapes in vars(MODEL).items() if shapes is None] == []
    assert sorted(FUNCTIONS.keys() - calls.keys()) == []


@each_name
def test_no_state_changes_a_result(calls, name):
    for call in calls[name]:
        expected = plain_outcome(call)
        with torch.inference_mode():
            of_inference_tensors = call.copied()
        trials = [(state, enter(), call.copied()) for state, enter in STATES.items()]
        trials.append(("inference tensors, outside inference mode", contextlib.nullcontext(), of_inference_tensors))
        for state, context, trial in trials:
            try:
                with context:
                    result = trial.run()
                assert_same_outcome(outcome(trial, result), expected)
            except Exception as error:
                error.add_note(f"under {state}")
                raise


def each_with_a_gradient(call):
    """Copies of the call, in each of which one of the caller's tensors requires a gradient."""
    # `compat` moves 8-bit scales about as bytes, and block scales never carry a gradient.
    types = torch.bfloat16, torch.float16, torch.float32, *[torch.float8_e4m3fn] * ("compat" not in call.name)

    def candidates(call):
        private = dsv4_cute.PackedWeights | dsv4_cute.Experts | torch.nn.Module
        given = [value for value in call.arguments.values() if not isinstance(value, private)]
        return [tensor for tensor in tensors_in(given) if tensor.dtype in types]

    for index in range(len(candidates(call))):
        trial = call.copied()
        candidates(trial)[index].requires_grad_()
        yield trial


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name not in PACKING])
def test_a_gradient_is_passed_on_or_warned_of_once(calls, name):
    for call in calls[name][-4:]:
        expected = plain_outcome(call)
        for trial in each_with_a_gradient(call):
            with warnings.catch_warnings(record=True, action="default") as caught:
                with torch.no_grad():
                    trial.run()
                assert not any(LOST_GRADIENT in str(each.message) for each in caught)
                result = trial.run()
            assert_same_outcome(outcome(trial, result), expected)
            warned = sum(LOST_GRADIENT in str(each.message) for each in caught)
            assert warned == 1 or any(tensor.requires_grad for tensor in tensors_in(result))


def rising_versions(call):
    """For each tensor among the arguments, whether the call raises its version."""
    before = [(tensor, tensor._version) for tensor in tensors_in(call.arguments)]
    call.run()
    return [tensor._version > version for tensor, version in before]


_META_OFFSETS = itertools.count(0, 2**30)


def on_meta(tensor):
    """At an address of its own. Meta tensors all start at 0, and an `out` that overlaps is written through a copy."""
    offset = next(_META_OFFSETS) // tensor.itemsize
    return torch.empty(offset + tensor.numel(), dtype=tensor.dtype, device="meta")[offset:].view(tensor.shape)


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if not name.endswith("__init__")])
def test_the_version_of_what_is_written_rises(calls, name):
    for recorded in calls[name]:
        call = recorded.copied()
        if call.arguments.get("out") is not None:
            call.arguments["out"] = call.arguments["out"].contiguous()  # so that a kernel writes it, and not torch
        written = {id(call.arguments.get(argument)) for argument in ("out", "workspace")}
        risen = rising_versions(call)
        for tensor, original, rose in zip(
            tensors_in(call.arguments), tensors_in(recorded.arguments), risen, strict=True
        ):
            changed = not torch.equal(*(each.flatten().contiguous().view(torch.uint8) for each in (tensor, original)))
            assert rose or not (changed or id(tensor) in written)
        if any(risen) and name not in PACKING and tensors_in(call.arguments)[0].is_cpu:
            with recording(jit.Gpu("sm_90a", 132)):  # the GPU's path, where there is none
                assert rising_versions(call.copied(on_meta)) == risen


def test_autograd_notices_that_a_saved_tensor_was_overwritten(device):
    experts, (x, *routing) = random_experts(("mxfp4", "bf16"), device), routed_tokens(device)
    loss = (torch.ones_like(x, requires_grad=True) * x).sum()
    dsv4_cute.run_moe(x, experts, *routing, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_residual_around_the_layer_is_warned_of(device, compiled):
    experts, (x, *routing) = random_experts(("mxfp4", "bf16"), device), routed_tokens(device)

    def block(x):
        return x + dsv4_cute.run_moe(x, experts, *routing)

    torch.compiler.reset()
    with pytest.warns(UserWarning, match=LOST_GRADIENT):
        (torch.compile(block, fullgraph=True, backend="aot_eager") if compiled else block)(x.requires_grad_())


def test_large_rows_do_not_overflow_under_autocast(device):
    weights = dsv4_cute.pack_weights(ones("mxfp4", 1, 16, device))
    x = torch.full((2, 256), 29952.0, dtype=torch.bfloat16, device=device)
    with autocast(torch.float16):
        assert (dsv4_cute.run_grouped_gemm(x, weights) == 29952.0 * 256).all()


def test_an_inherited_precision_goes_on_being_inherited():
    products = torch.backends.mkldnn.matmul
    products.fp32_precision = "none"  # as at the start of a process
    with torch.backends.flags(fp32_precision="tf32"):
        with plain_torch():
            with plain_torch():
                pass
            assert products.fp32_precision == "ieee"
        assert products.fp32_precision == "tf32"
    assert products.fp32_precision == "none"
