"""The one door to inline PTX. Operands are `$0`, `$1`, ...: results first, then inputs.

The public `cute.arch.inline_ptx` will not do: in DSL 4.8 it makes every statement volatile, so that no arithmetic could
be merged or moved.
"""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass._mlir.dialects import llvm


def _register_class(kind: Any) -> str:
    return "f" if kind is cutlass.Float32 else {16: "h", 32: "r", 64: "l"}[kind.width]


def _emit(text: str, results: Sequence[Any], inputs: Sequence[Any], ordered: bool) -> Any:
    values = [cutlass.Int32(value) if isinstance(value, int) else cutlass.as_numeric(value) for value in inputs]
    constraints = [f"={_register_class(kind)}" for kind in results] + [_register_class(type(v)) for v in values]
    types = [kind.mlir_type for kind in results]
    returned = llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None)
    operands = [value.ir_value() for value in values]
    clobbers = ["~{memory}"] * ordered
    made = llvm.inline_asm(returned, operands, text, ",".join(constraints + clobbers), has_side_effects=ordered)
    if len(results) > 1:
        return [kind(llvm.extractvalue(kind.mlir_type, made, [i])) for i, kind in enumerate(results)]
    return results[0](made) if results else None


def pure(text: str, result: Any, *inputs: Any) -> Any:
    """Arithmetic, which the compiler may move, merge or drop. `result` is a type, or a list of types."""
    return _emit(text, result if isinstance(result, list) else [result], inputs, ordered=False)


def effect(text: str, *inputs: Any, results: Sequence[Any] = ()) -> Any:
    """An instruction that touches memory or other threads: it stays, and keeps its place among memory accesses."""
    return _emit(text, results, inputs, ordered=True)


def vector_operands(first: int, count: int) -> tuple[str, str]:
    """The type suffix and the register list of an access."""
    return f".v{count}.b32" if count > 1 else ".b32", "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"
