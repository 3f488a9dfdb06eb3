// What feeds Hopper's products: barriers, rings of buffers and the tensor copy engine. CUDA only.
#pragma once

#include "gpu/mma_hopper.h"

#if defined(JK_HOPPER_HOST)
#include <cuda.h>

namespace jk::gpu::hopper {

// A box is this many rows of one panel of a SharedMatrix of 16-bit elements.
inline constexpr int kBoxRows = 64, kBoxColumns = 64;

// Describes four axes of 16-bit elements to the copy engine, the innermost first. Strides are those
// of the outer three, in bytes.
inline CUtensorMap MapAxes(const void* data, const cuuint64_t (&sizes)[4],
                           const cuuint64_t (&strides)[3], const cuuint32_t (&box)[4]) {
  // Asking the runtime for it keeps the module loadable on a machine with no driver.
  static const auto encode = [] {
    void* address = nullptr;
#if CUDART_VERSION >= 12050
    Check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &address, 12000, 0));
#else
    Check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &address, 0));
#endif
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(address);
  }();
  const cuuint32_t steps[] = {1, 1, 1, 1};
  CUtensorMap map;
  Require(encode && encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(data), sizes,
                           strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                           CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                           CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS,
          "the driver cannot describe an array to the tensor copy engine");
  return map;
}

// The same for CopyBoxes, of a row-major [outer, rows, inner, columns] array.
inline CUtensorMap MapBoxes(void* data, uint64_t outer, uint64_t rows, uint64_t inner,
                            uint64_t columns) {
  return MapAxes(data, {columns, inner, rows, outer},
                 {2 * columns, 2 * columns * inner, 2 * columns * inner * rows},
                 {kBoxColumns, 1, kBoxRows, 1});
}

// A barrier in shared memory. Its phases, counted from 0, each end after `arrivals` arrivals.
struct Barrier {
  uint64_t state;

#if defined(JK_HOPPER_DEVICE)
  JK_DEVICE void Init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(SharedAddress(this)), "r"(arrivals));
  }
  JK_DEVICE void Arrive(int count = 1) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(SharedAddress(this)), "r"(count)
                 : "memory");
  }
  // The phase also waits for the copies that this thread has started.
  JK_DEVICE void ArriveWithCopies() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(SharedAddress(this)) : "memory");
    Arrive();
  }
  // The phase also waits for this many bytes from CopyBoxes or CopyBulk.
  JK_DEVICE void Expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(SharedAddress(this)), "r"(bytes)
                 : "memory");
  }
  // Waits for the end of a phase. Phase -1 has always ended. Keep it off the very start of a loop's
  // body, where ptxas merges the two loops and then takes all that the outer one carries for
  // divergent.
  JK_DEVICE void Wait(int phase) {
    asm volatile(
        "{.reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
        "@!done bra again;}" ::"r"(SharedAddress(this)),
        "r"(phase & 1)
        : "memory");
  }
#endif
};

// Buffers that producers fill and consumers drain. Both count uses from 0.
template <int kSlots>
struct Ring {
  Barrier filled[kSlots], drained[kSlots];

#if defined(JK_HOPPER_DEVICE)
  JK_DEVICE void Init(int producer_threads, int consumer_warps) {
    for (int i = 0; i < kSlots; ++i) {
      filled[i].Init(producer_threads), drained[i].Init(consumer_warps * kWarpSize);
    }
  }
  JK_DEVICE Barrier& WaitForRoom(unsigned use) {
    drained[use % kSlots].Wait(use / kSlots - 1);
    return filled[use % kSlots];
  }
  JK_DEVICE void WaitForData(unsigned use) { filled[use % kSlots].Wait(use / kSlots); }
  // For a slot that only products have read, which a warp waits for as one.
  JK_DEVICE void Release(unsigned use) {
    SyncWarp();
    if (Lane() == 0) drained[use % kSlots].Arrive(kWarpSize);
  }
  // For one that lanes have loaded from, so that racecheck sees each of them leave.
  JK_DEVICE void ReleaseByLane(unsigned use) { drained[use % kSlots].Arrive(); }
#endif
};

#if defined(JK_HOPPER_DEVICE)

// Barrier `id`, from 1, among some of a block's warps.
JK_DEVICE void SyncNamed(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
JK_DEVICE void ArriveNamed(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// A barrier among the threads of a cluster that have not ended.
JK_DEVICE void ArriveInCluster() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
JK_DEVICE void WaitForCluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same place in another block's shared memory.
template <typename T>
JK_DEVICE T* InBlockOfCluster(T* own, int block) {
  T* theirs;
  asm("mapa.u64 %0, %1, %2;" : "=l"(theirs) : "l"(own), "r"(block));
  return theirs;
}

template <int kCount>
JK_DEVICE void ShrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
JK_DEVICE void GrowRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Two warpgroups start their products in turn, so that one's arithmetic hides behind the other's
// products. Both call these equally often.
struct Turns {
  int group;

  JK_DEVICE void Open() const {
    if (group == 1) End();
  }
  JK_DEVICE void Await() const { SyncNamed(2 + group, 2 * kGroupThreads); }
  JK_DEVICE void End() const { ArriveNamed(3 - group, 2 * kGroupThreads); }
  JK_DEVICE void Close() const {
    if (group == 0) Await();
  }
};

// Starts to copy the box at these coordinates, with zeros beyond the array. One thread calls it,
// and has told the barrier to expect the bytes.
JK_DEVICE void CopyBox(void* to, const CUtensorMap& from, int innermost, int second, int third,
                       int outermost, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(SharedAddress(to)),
      "l"(&from), "r"(innermost), "r"(second), "r"(third), "r"(outermost),
      "r"(SharedAddress(&barrier))
      : "memory");
}

// Starts to fill `to` from a map that MapBoxes made. One thread calls it.
template <typename T, int kRows, int kColumns>
JK_DEVICE void CopyBoxes(SharedMatrix<T, kRows, kColumns> to, const CUtensorMap& from, int outer,
                         int first_row, int inner, Barrier& barrier) {
  barrier.Expect(to.kBytes);
#pragma unroll
  for (int column = 0; column < kColumns; column += kBoxColumns) {
#pragma unroll
    for (int row = 0; row < kRows; row += kBoxRows) {
      CopyBox(to.At(row, column), from, column, inner, first_row + row, outer, barrier);
    }
  }
}

// The same for one object, aligned to 16 bytes.
template <typename T>
JK_DEVICE void CopyBulk(T* to, const T* from, Barrier& barrier) {
  barrier.Expect(sizeof(T));
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(SharedAddress(to)),
      "l"(from), "n"(sizeof(T)), "r"(SharedAddress(&barrier))
      : "memory");
}

// Dynamic shared memory at the alignment that swizzled matrices need.
template <typename T>
JK_DEVICE T& AlignedShared() {
  extern __shared__ __align__(1024) unsigned char aligned_shared[];
  return *reinterpret_cast<T*>(aligned_shared);
}

#endif  // JK_HOPPER_DEVICE

}  // namespace jk::gpu::hopper

#endif  // JK_HOPPER_HOST
