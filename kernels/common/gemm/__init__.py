"""The parts of the grouped GEMM that do not depend on the tensor-core instruction."""
