"""The package's structure: what may import what, what importing costs, and which names are public."""

import ast
import functools
import graphlib
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import dsv4_cute

PACKAGE = Path(dsv4_cute.__file__).parent
# What each of the lower layers may import besides itself. All other modules stand above these.
# From kernels/ they take only plain geometry, which needs no compiler.
LAYERS = {
    "kernels": set(),
    "checks": set(),
    "torch_state": set(),
    "jit": {"kernels"},
    "formats": {"checks", "kernels", "torch_state"},
    "ops": {"checks", "formats", "jit", "kernels", "torch_state"},
}
PUBLIC_NAMES = """
    Experts Fp8Tensor Fp8Weight MoeLayer Mxfp4Tensor Nvfp4Tensor PackedWeights SwiGLU
    fp8_gemv indexer_scores indexer_topk load_experts mhc_post mhc_pre mhc_rmsnorm_quantize_nvfp4 moe_workspace_bytes
    pack_weights paged_indexer_topk quantize_fp8 quantize_fp8_weight quantize_mxfp4 quantize_nvfp4 run_grouped_gemm
    run_moe run_moe_masked store_indexer_keys swizzle_scales topk_indices unswizzle_scales warmup
    compress_kv indexer_queries norm_rope rope_table sparse_attention store_kv
    fp8_linear mhc_head mhc_post_pre route_tokens
"""


@functools.cache
def imports():
    """For each module of the package, the modules that it imports, at any depth of its code."""
    files = {}
    for folder, _, names in os.walk(PACKAGE, followlinks=True):
        for path in (Path(folder, name) for name in names if name.endswith(".py")):
            parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
            files[".".join(parts).removesuffix(".__init__")] = path, ".".join(parts[:-1])

    def imported_by(node, package):
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        if not isinstance(node, ast.ImportFrom):
            return []
        base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        return [f"{base}.{alias.name}" if f"{base}.{alias.name}" in files else base for alias in node.names]

    return {
        module: {name for node in ast.walk(ast.parse(path.read_bytes())) for name in imported_by(node, package)}
        for module, (path, package) in files.items()
    }


def layer_of(module):
    return [*module.split("."), "the package root"][1]


def own(modules):
    return {module for module in modules if module.partition(".")[0] == "dsv4_cute"}


def importers_of(library):
    return {module for module, names in imports().items() if any(name.partition(".")[0] == library for name in names)}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_what_lies_below(layer):
    edges = [(module, name) for module, names in imports().items() if layer_of(module) == layer for name in own(names)]
    assert [edge for edge in edges if layer_of(edge[1]) not in {layer, *LAYERS[layer]}] == []


def family_of(module):
    return [*module.split("."), None, None][2] if layer_of(module) in ("kernels", "ops") else None


def test_common_code_imports_no_family():
    edges = [(module, name) for module, names in imports().items() if family_of(module) == "common" for name in names]
    assert edges and [edge for edge in edges if family_of(edge[1]) not in (None, "common")] == []


def test_families_form_no_cycle():
    uses = {}
    for module, names in imports().items():
        if family := family_of(module):
            uses.setdefault(family, set()).update({family_of(name) for name in own(names)} - {None, family})
    uses["fp4_gemm"].discard("grouped_gemm")  # its back end for Blackwell, which shares its schedule
    assert set(graphlib.TopologicalSorter(uses).static_order()) == set(uses)


def test_a_reference_launches_nothing():
    references = {module: own(names) for module, names in imports().items() if module.endswith("reference")}
    assert references and [module for module, names in references.items() if "jit" in map(layer_of, names)] == []


def test_benchmarks_import_no_tests():
    sources = [path.read_text() for path in (Path(__file__).parents[1] / "benchmarks").glob("*.py")]
    assert sources and not any("from tests" in source or "import tests" in source for source in sources)


def test_imports_form_no_cycle():
    order = graphlib.TopologicalSorter({module: own(names) for module, names in imports().items()}).static_order()
    assert set(order) == set(imports())


def test_only_kernels_and_the_compile_module_import_the_compiler():
    assert {module for module in importers_of("cutlass") if layer_of(module) != "kernels"} == {"dsv4_cute.jit.compiler"}


def test_kernels_import_no_torch():
    assert {module for module in importers_of("torch") if layer_of(module) == "kernels"} == set()


def test_no_kernel_asks_the_dsl_for_its_block_size():
    """DSL 4.8 would miscompile it: see kernels/common/ptx/block.py."""
    sources = {path: path.read_text() for path in (PACKAGE / "kernels").rglob("*.py")}
    assert sources and [path for path, text in sources.items() if "block_dim(" in text] == []


def test_no_gpu_work_is_done_in_triton():
    assert importers_of("triton") == set()


def test_public_names():
    assert sorted(dsv4_cute.__all__) == sorted(PUBLIC_NAMES.split())
    assert [name for name in dsv4_cute.__all__ if not getattr(dsv4_cute, name).__doc__] == []


IMPORT_AND_REPORT = """
import json, os, sys, torch

effects = []

def audit(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("os.mkdir", "subprocess.Popen"):
        effects.append(f"{event} {arguments[0]}")

sys.addaudithook(audit)
torch.cuda._lazy_init = lambda: effects.append("started CUDA")
before = set(sys.modules)
import dsv4_cute, dsv4_cute.compat
print(json.dumps([effects, sorted(set(sys.modules) - before)]))
"""


def test_importing_starts_no_compiler_or_cuda_and_writes_nothing(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "HOME": str(tmp_path)}
    command = [sys.executable, "-B", "-c", IMPORT_AND_REPORT]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    effects, modules = json.loads(done.stdout)
    assert effects == []
    assert list(tmp_path.iterdir()) == []
    heavy = ("cutlass", "cuda", "transformers", "triton", "typer")
    assert [module for module in modules if module.partition(".")[0] in heavy] == []
