// Hopper's warpgroup products. CUDA only.
//
// A warpgroup is four warps that multiply 64 rows at once, asynchronously. Each warp holds 16 of
// the rows, as a row of mma.h's tiles. Shared operands are SharedMatrix, aligned to 1,024 bytes.
#pragma once

#include <cstdlib>
#include <string_view>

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

// JAXKERNELS_GPU_ISA=portable says no, so that the portable kernels can be tested and timed here.
template <typename Kernel>
bool CanRun(Kernel kernel) {
  const char* choice = std::getenv("JAXKERNELS_GPU_ISA");
  if (choice && std::string_view(choice) == "portable") return false;
  cudaFuncAttributes attributes;
  Check(cudaFuncGetAttributes(&attributes, kernel));
  return attributes.maxThreadsPerBlock > kWarpSize;
}

inline void ZeroAsync(const Device& device, void* memory, size_t bytes) {
  Check(cudaMemsetAsync(memory, 0, bytes, static_cast<cudaStream_t>(device.stream)));
}

#if defined(JK_HOPPER_DEVICE)

JK_DEVICE uint32_t SharedAddress(const void* pointer) { return __cvta_generic_to_shared(pointer); }

JK_DEVICE const void* FromSharedAddress(uint32_t address) {
  return __cvta_shared_to_generic(address);
}

// From one of the four lanes that share a row of a tile.
template <typename T>
JK_DEVICE T ShuffleInFour(T value, int lane) {
  return __shfl_sync(~0u, value, lane, 4);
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
#define JK_TILE(use, t) use(c[t].x[0]), use(c[t].x[1]), use(c[t].x[2]), use(c[t].x[3]), \
                        use(c[t].x[4]), use(c[t].x[5]), use(c[t].x[6]), use(c[t].x[7])
#define JK_TILES_32(use) JK_TILE(use, 0), JK_TILE(use, 1)
#define JK_TILES_64(use) JK_TILES_32(use), JK_TILE(use, 2), JK_TILE(use, 3)
#define JK_TILES_128(use) JK_TILES_64(use), \
                          JK_TILE(use, 4), JK_TILE(use, 5), JK_TILE(use, 6), JK_TILE(use, 7)
#define JK_TILES_256(use) JK_TILES_128(use), \
                          JK_TILE(use, 8), JK_TILE(use, 9), JK_TILE(use, 10), JK_TILE(use, 11), \
                          JK_TILE(use, 12), JK_TILE(use, 13), JK_TILE(use, 14), JK_TILE(use, 15)
#define JK_NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define JK_NAMES_64 JK_NAMES_32 ", " \
                    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define JK_NAMES_128 JK_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, " \
                     "%44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, " \
                     "%59, %60, %61, %62, %63"
#define JK_NAMES_256 JK_NAMES_128 \
                     ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74" \
                     ", %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85" \
                     ", %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96" \
                     ", %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107" \
                     ", %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118" \
                     ", %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define JK_ASM(use, type, n, operands, ...)                                                   \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                \
               " {" JK_NAMES_##n "}, " operands ";" : JK_TILES_##n(use) : __VA_ARGS__)
#define JK_TYPED_WGMMA(use, ...)                                                              \
  if constexpr (std::is_same_v<T, BFloat16>) JK_ASM(use, "bf16", __VA_ARGS__);                \
  else JK_ASM(use, "f16", __VA_ARGS__)
#define JK_WGMMA(...)                                                                         \
  if constexpr (kAccumulate) { JK_TYPED_WGMMA("+f", __VA_ARGS__); }                           \
  else { JK_TYPED_WGMMA("=f", __VA_ARGS__); }
// clang-format on

// Starts c = a · bᵀ, or c += a · bᵀ, over 16 columns, for kTiles (4, 8 or 16) tiles of c. Either
// factor may lie transposed in shared memory.
template <typename T, int kTiles, bool kAccumulate, bool kTransposedA = false,
          bool kTransposedB = false>
JK_DEVICE void StartProduct(Accumulator* c, uint64_t a, uint64_t b) {
#define JK_INPUTS \
  "l"(a), "l"(b), "n"(int{kAccumulate}), "n"(int{kTransposedA}), "n"(int{kTransposedB})
  if constexpr (kTiles == 4) {
    JK_WGMMA(64, "%32, %33, %34, 1, 1, %35, %36", JK_INPUTS);
  } else if constexpr (kTiles == 8) {
    JK_WGMMA(128, "%64, %65, %66, 1, 1, %67, %68", JK_INPUTS);
  } else {
    JK_WGMMA(256, "%128, %129, %130, 1, 1, %131, %132", JK_INPUTS);
  }
#undef JK_INPUTS
}

// The same with `a` in registers; with Side::kRightTransposed, the product is a · b.
template <typename T, int kTiles, bool kAccumulate, Side kSide = Side::kRight>
JK_DEVICE void StartProduct(Accumulator* c, const Tile<T>& a, uint64_t b) {
#define JK_INPUTS                                                             \
  "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "l"(b), \
      "n"(int{kAccumulate}), "n"(int{kSide == Side::kRightTransposed})
  if constexpr (kTiles == 2) {
    JK_WGMMA(32, "{%16, %17, %18, %19}, %20, %21, 1, 1, %22", JK_INPUTS);
  } else if constexpr (kTiles == 4) {
    JK_WGMMA(64, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38", JK_INPUTS);
  } else if constexpr (kTiles == 8) {
    JK_WGMMA(128, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70", JK_INPUTS);
  } else {
    JK_WGMMA(256, "{%128, %129, %130, %131}, %132, %133, 1, 1, %134", JK_INPUTS);
  }
}

// Starts c = a · bᵀ as one group. `a` starts at this warpgroup's rows.
template <typename T, int kLeftRows, int kRows, int kDepth>
JK_DEVICE void StartScores(Accumulator (&c)[kRows / kTile], SharedMatrix<T, kLeftRows, kDepth> a,
                           SharedMatrix<T, kRows, kDepth> b) {
  BeginProducts();
  StartProduct<T, kRows / kTile, false>(c, Describe(a, 0, 0), Describe(b, 0, 0));
#pragma unroll
  for (int d = kTile; d < kDepth; d += kTile) {
    StartProduct<T, kRows / kTile, true>(c, Describe(a, 0, d), Describe(b, 0, d));
  }
  CommitProducts();
}

// Starts c += a · b as one group; with Side::kRight, c += a · bᵀ.
template <Side kSide = Side::kRightTransposed, int kTiles, typename T, int kSteps, typename Right>
JK_DEVICE void StartSums(Accumulator (&c)[kTiles], const Tile<T> (&a)[kSteps], Right b) {
  Pin(c);
  BeginProducts();
#pragma unroll
  for (int n = 0; n < kSteps; ++n) {
#pragma unroll
    for (int t = 0; t < kTiles; t += 8) {
      const uint64_t right = kSide == Side::kRight ? Describe(b, t * kTile, n * kTile)
                                                   : Describe(b, n * kTile, t * kTile);
      if (t + 8 <= kTiles) {
        StartProduct<T, Min(kTiles, 8), true, kSide>(c + t, a[n], right);
      } else {
        StartProduct<T, 4, true, kSide>(c + t, a[n], right);
      }
    }
  }
  CommitProducts();
}

#undef JK_INPUTS
#undef JK_WGMMA
#undef JK_TYPED_WGMMA
#undef JK_ASM
#undef JK_NAMES_256
#undef JK_NAMES_128
#undef JK_NAMES_64
#undef JK_NAMES_32
#undef JK_TILES_256
#undef JK_TILES_128
#undef JK_TILES_64
#undef JK_TILES_32
#undef JK_TILE

#endif  // JK_HOPPER_DEVICE

}  // namespace jk::gpu::hopper

#endif  // __CUDACC__
