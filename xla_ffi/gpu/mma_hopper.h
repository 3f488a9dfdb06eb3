// Hopper's warpgroup products, and the barriers that feed them. CUDA only.
//
// A warpgroup is four warps that multiply 64 rows at once, asynchronously. Each warp holds 16 of
// the rows, as a row of mma.h's tiles. Shared operands are SharedMatrix, aligned to 1,024 bytes.
#pragma once

#include "gpu/shared_matrix.h"

#if defined(__CUDACC__)
#define JK_HOPPER_HOST 1
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define JK_HOPPER_DEVICE 1
#endif

namespace jk::gpu::hopper {

inline constexpr int kGroupThreads = 128, kGroupRows = 64;

// For __launch_bounds__. Kernels are empty in a build without sm_90a, and this bound says so.
#if defined(JK_HOPPER_DEVICE)
constexpr int MaxThreads(int threads) { return threads; }
#else
constexpr int MaxThreads(int) { return kWarpSize; }
#endif

template <typename Kernel>
bool CanRun(Kernel kernel) {
  cudaFuncAttributes attributes;
  Check(cudaFuncGetAttributes(&attributes, kernel));
  return attributes.maxThreadsPerBlock > kWarpSize;
}

inline void ZeroAsync(const Device& device, void* memory, size_t bytes) {
  Check(cudaMemsetAsync(memory, 0, bytes, static_cast<cudaStream_t>(device.stream)));
}

#if defined(JK_HOPPER_DEVICE)

JK_DEVICE uint32_t SharedAddress(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// A barrier in shared memory. Its phases, counted from 0, each end after `arrivals` arrivals.
struct Barrier {
  uint64_t state;

  JK_DEVICE void Init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(SharedAddress(this)), "r"(arrivals));
  }
  JK_DEVICE void Arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(SharedAddress(this)) : "memory");
  }
  // The phase also waits for the copies that this thread has started.
  JK_DEVICE void ArriveWithCopies() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(SharedAddress(this)) : "memory");
    Arrive();
  }
  // Waits for the end of a phase. Phase -1 has always ended.
  JK_DEVICE void Wait(int phase) {
    asm volatile(
        "{.reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
        "@!done bra again;}" ::"r"(SharedAddress(this)),
        "r"(phase & 1)
        : "memory");
  }
};

// Barrier `id`, from 1, among some of a block's warps.
JK_DEVICE void SyncNamed(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
JK_DEVICE void ArriveNamed(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

template <int kCount>
JK_DEVICE void ShrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
JK_DEVICE void GrowRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Makes ordinary writes to shared memory, once they have been waited for, visible to products.
JK_DEVICE void FenceShared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Keeps the compiler from moving uses of accumulators across the start or the end of a product.
template <int kTiles>
JK_DEVICE void Pin(Accumulator (&tiles)[kTiles]) {
#pragma unroll
  for (int i = 0; i < kTiles * kLaneElements; ++i) {
    asm volatile("" : "+f"(tiles[i / kLaneElements].x[i % kLaneElements])::"memory");
  }
}

JK_DEVICE void BeginProducts() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
JK_DEVICE void CommitProducts() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
JK_DEVICE void WaitForProducts() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Names the part of a matrix from (row, column), which are multiples of 16, for a product.
template <typename T, int kRows, int kColumns>
JK_DEVICE uint64_t Describe(SharedMatrix<T, kRows, kColumns> matrix, int row, int column) {
  using Matrix = SharedMatrix<T, kRows, kColumns>;
  static_assert(Matrix::kPanelWidth == 128);
  // In units of 16 bytes: the start, the next panel, and the next 8 rows. Then the swizzle.
  const uint32_t low = SharedAddress(matrix.data) / 16 +
                       Matrix::Offset(row, column * sizeof(T)) / 16 +
                       (Matrix::kPanelBytes / 16 << 16);
  return low | uint64_t{1024 / 16} << 32 | uint64_t{1} << 62;
}

// clang-format off
#define JK_TILE(t) "+f"(c[t].x[0]), "+f"(c[t].x[1]), "+f"(c[t].x[2]), "+f"(c[t].x[3]), \
                   "+f"(c[t].x[4]), "+f"(c[t].x[5]), "+f"(c[t].x[6]), "+f"(c[t].x[7])
#define JK_TILES_64 JK_TILE(0), JK_TILE(1), JK_TILE(2), JK_TILE(3)
#define JK_TILES_128 JK_TILES_64, JK_TILE(4), JK_TILE(5), JK_TILE(6), JK_TILE(7)
#define JK_NAMES_64 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
                    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define JK_NAMES_128 JK_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, " \
                     "%44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, " \
                     "%59, %60, %61, %62, %63"
#define JK_TYPED_WGMMA(type, n, operands, ...)                                                \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                \
               " {" JK_NAMES_##n "}, " operands ";" : JK_TILES_##n : __VA_ARGS__)
#define JK_WGMMA(...)                                                                         \
  if constexpr (std::is_same_v<T, BFloat16>) JK_TYPED_WGMMA("bf16", __VA_ARGS__);             \
  else JK_TYPED_WGMMA("f16", __VA_ARGS__)
// clang-format on

// Starts c = a · bᵀ, or c += a · bᵀ, over 16 columns, for kTiles (4 or 8) tiles of c.
template <typename T, int kTiles, bool kAccumulate>
JK_DEVICE void StartProduct(Accumulator* c, uint64_t a, uint64_t b) {
  if constexpr (kTiles == 4) {
    JK_WGMMA(64, "%32, %33, %34, 1, 1, 0, 0", "l"(a), "l"(b), "n"(int{kAccumulate}));
  } else {
    JK_WGMMA(128, "%64, %65, %66, 1, 1, 0, 0", "l"(a), "l"(b), "n"(int{kAccumulate}));
  }
}

// Starts c += a · bᵀ with `a` in registers; with Side::kRightTransposed, c += a · b.
template <typename T, int kTiles, Side kSide>
JK_DEVICE void StartProduct(Accumulator* c, const Tile<T>& a, uint64_t b) {
#define JK_INPUTS                                                             \
  "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "l"(b), \
      "n"(int{kSide == Side::kRightTransposed})
  if constexpr (kTiles == 4) {
    JK_WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, %37", JK_INPUTS);
  } else {
    JK_WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, %69", JK_INPUTS);
  }
}

#undef JK_INPUTS
#undef JK_WGMMA
#undef JK_TYPED_WGMMA
#undef JK_NAMES_128
#undef JK_NAMES_64
#undef JK_TILES_128
#undef JK_TILES_64
#undef JK_TILE

#endif  // JK_HOPPER_DEVICE

}  // namespace jk::gpu::hopper

#endif  // __CUDACC__
