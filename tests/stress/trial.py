"""One seeded random case: its draws, where its tensors lie, and what was found.

Nothing here waits for the GPU until `assert_all_passed`, so thousands of cases take seconds even on a shared card.
"""

import math
import random

import torch
from torch.overrides import TorchFunctionMode

from testkit.compare import row_errors
from testkit.quantized import fields
from tests.support.guards import Guards

INDEX_TYPES = (torch.int32, torch.int64)
_ALLOCATORS = (torch.empty, torch.empty_like, torch.Tensor.new_empty)


class Trial(random.Random):
    def __init__(self, seed, device):
        super().__init__(seed)
        self.name, self.device = f"seed {seed}", device
        self.guards = Guards(device, margin=1024)
        self.findings = []  # (what, a number on the device, its bound)
        # What fresh memory holds: NaN and -1, or huge numbers, which also show a -1 that was never written.
        self.garbage = self.choice([0xFF, 0x7F])

    def size(self, most, multiple=1):
        """Log-uniform up to `most`, and often next to a power of two, where tiles end."""
        count = most // multiple
        size = int((count + 1) ** self.random())
        if self.random() < 0.3:
            size = 2 ** round(math.log2(size)) + self.randint(-1, 1)
        return multiple * min(max(size, 1), count)

    def maybe(self, value):
        return self.choice([value, None])

    def indices(self, low, high, *shape, wild=True):
        """int32 or int64 from `low` to `high`. In some cases a few are garbage, such as is valid in its low word."""
        dtype = self.choice(INDEX_TYPES)
        return self.spoil(torch.randint(low, high + 1, shape, dtype=dtype, device=self.device), high, wild)

    def spoil(self, indices, high, wild=True):
        if not wild or self.random() < 0.5:
            return indices
        limits = torch.iinfo(indices.dtype)
        garbage = [-1, high + 1, high + 64, limits.min, limits.max, 2**31 - 1, -(2**31), 2**26, 2**30 + 1]
        garbage += [2**31, 2**32, 2**32 + 1, 1 - 2**32] * (indices.dtype == torch.int64)
        chance = torch.rand(indices.shape, device=self.device)
        for share in 0.15, 0.07:
            indices = indices.masked_fill(chance < share, self.choice(garbage))
        return indices

    def empty(self, shape, dtype):
        """Garbage between guards: dense, unaligned, with gaps after rows or elements, or with two axes swapped."""
        layout = self.choice(["dense", "dense", "dense", "dense", "shifted", "padded", "stepped", "swapped"])
        if layout == "stepped":
            return self._garbage((*shape, 1), dtype, row_padding=1)[..., 0]
        if layout == "swapped" and len(shape) > 1:
            return self._garbage((*shape[:-2], shape[-1], shape[-2]), dtype).mT
        offset = self.choice([1, 2, 4, 8, 16]) * (layout == "shifted")
        return self._garbage(shape, dtype, offset=offset, row_padding=self.choice([1, 8, 16]) * (layout == "padded"))

    def place(self, value):
        """A copy of a tensor, or of a quantized tensor's fields, laid out as by `empty`."""
        if isinstance(value, torch.Tensor):
            return self.empty(value.shape, value.dtype).copy_(value) if value.dim() else value
        if not type(value).__name__.endswith(("Tensor", "Fp8Weight")):
            return value
        return type(value)(**{name: self.place(field) for name, field in vars(value).items()})

    def run(self, operation, *arguments, **options):
        """Call it on placed copies. What it allocates, results and workspaces alike, is garbage between guards."""
        arguments = [self.place(value) for value in arguments]
        options = {name: self.place(value) for name, value in options.items()}
        with _Allocating(self._garbage):
            return operation(*arguments, **options)

    def _garbage(self, shape, dtype, **placement):
        tensor = self.guards.empty(shape, dtype, **placement)
        if self.garbage != 0xFF:
            tensor.view(torch.uint8).fill_(self.garbage)
        return tensor

    def expect_at_most(self, what, numbers, bound):
        self.findings.append((what, numbers.double().nan_to_num(nan=torch.inf).max(), bound))

    def expect_rows_close(self, what, actual, exact, bound):
        assert actual.shape == exact.shape, f"{self.name}: {what}"
        self.expect_at_most(f"row error of {what}", row_errors(actual, exact), bound)

    def expect_equal(self, what, actual, expected):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), f"{self.name}: {what}"
        self.expect_at_most(f"wrong elements of {what}", (actual != expected).sum(), 0)

    def expect_same_bits(self, what, actual, expected):
        self.expect_equal(what, as_bytes(actual), as_bytes(expected))


def as_bytes(value):
    """A tensor, all fields of a quantized one, or a tuple of such, as one vector."""
    if isinstance(value, tuple):
        return torch.cat([as_bytes(each) for each in value])
    tensors = [value] if isinstance(value, torch.Tensor) else fields(value)
    return torch.cat([each.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8) for each in tensors])


class _Allocating(TorchFunctionMode):
    def __init__(self, allocate):
        super().__init__()
        self.allocate = allocate

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in _ALLOCATORS and result.dim() and result.numel() and result.is_contiguous():
            return self.allocate(result.shape, result.dtype)
        return result


def assert_all_passed(case, seeds, device):
    """Run `case(trial)` for each seed, and only then read what was found."""
    findings = []
    for seed in seeds:
        trial = Trial(seed, device)
        torch.manual_seed(seed)
        case(trial)
        trial.expect_at_most("changed guard bytes", trial.guards.count_changed(), 0)
        findings += [(trial.name, *finding) for finding in trial.findings]
    numbers = torch.stack([number for _, _, number, _ in findings]).tolist()
    failures = [
        f"{name}: {what} is {number:.3g}, over {bound}"
        for (name, what, _, bound), number in zip(findings, numbers, strict=True)
        if number > bound
    ]
    assert not failures, f"{len(failures)} of {len(findings)} checks failed:\n" + "\n".join(failures[:12])


def run_cases(case, count, device, first=0):
    """The dry run follows only the first cases: with test_every_kernel.py, they launch all that the others do."""
    count = {"cpu": count // 40, "meta": count // 20}.get(device.type, count)
    assert_all_passed(case, range(first, first + count), device)
