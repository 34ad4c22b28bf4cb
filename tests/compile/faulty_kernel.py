"""A kernel with faults on demand, to show that the checks of machine code can fail."""

import cutlass
import cutlass.cute as cute

from dsv4_cute.kernels.common.arguments import size, tensor
from dsv4_cute.kernels.common.ptx.inline import effect


class Faulty:
    def __init__(self, shared_kib=99, launch_kib=0, local_array=False, cluster_copy=False, moving_threads=0):
        self.shared_kib, self.local_array = shared_kib, local_array
        self.cluster_copy, self.moves_registers, self.threads = cluster_copy, moving_threads > 0, moving_threads or 32
        self.launch_bytes = launch_kib * 1024 or None  # in traced code, DSL 4.8 takes only numbers for `or`

    def arguments(self):
        return [tensor(cutlass.Int32, size())]

    @cute.jit
    def __call__(self, x, stream):
        shape = {"grid": (1, 1, 1), "block": (self.threads, 1, 1), "smem": self.launch_bytes}
        self.kernel(x).launch(**shape, min_blocks_per_mp=1, preferred_smem_carveout=100, stream=stream)

    @cute.kernel
    def kernel(self, x):
        thread, _, _ = cute.arch.thread_idx()
        shared = cutlass.memory.SmemAllocator().allocate_tensor(cutlass.Int32, cute.make_layout(self.shared_kib * 256))
        if cutlass.const_expr(self.moves_registers):
            cute.arch.setmaxregister_decrease(40)
        shared[thread] = x[thread]
        cute.arch.sync_threads()
        value = shared[x[0]]
        if cutlass.const_expr(self.local_array):
            too_many_registers = cute.make_rmem_tensor(1024, cutlass.Int32)
            for i in range(x[1]):
                too_many_registers[i] = x[i] * i
            value = too_many_registers[value]
        if cutlass.const_expr(self.cluster_copy):
            copy = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], 16, [$2];"
            effect(copy, value, x.iterator.toint(), x[2])
        x[thread] = value
