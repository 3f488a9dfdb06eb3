// 16 x 16 matrix tiles, spread over the lanes of a warp, and their product on the matrix units.
//
// Operands and accumulators share one layout, so a product can be the next product's operand
// with no exchange between lanes. Element e of a lane is at
// (TileRow(RowSlot(e)), TileColumn(e)); elements 2i and 2i + 1 are neighbours in a row.
#pragma once

#include <cstdint>
#include <type_traits>

#include "common/dtypes.h"
#include "gpu/vector.h"

namespace jk::gpu {

inline constexpr int kTile = 16;
inline constexpr int kLaneElements = kTile * kTile / kWarpSize;
inline constexpr int kLanePairs = kLaneElements / 2;
inline constexpr int kLaneRows = kWarpSize == 32 ? 2 : 1;  // rows in which a lane has elements

JK_DEVICE int Lane() { return threadIdx.x % kWarpSize; }

JK_DEVICE constexpr int RowSlot(int element) { return element / 2 % kLaneRows; }

JK_DEVICE int TileRow(int slot) { return kWarpSize == 32 ? Lane() / 4 + 8 * slot : Lane() % 16; }

JK_DEVICE int TileColumn(int element) {
  return kWarpSize == 32 ? 2 * (Lane() % 4) + element % 2 + 8 * (element / 4)
                         : 4 * (Lane() / 16) + element;
}

// The lanes that share a row differ in this bit and the next.
inline constexpr int kRowLaneBit = kWarpSize == 32 ? 1 : 16;

JK_DEVICE float RowMax(float x) {
  x = fmaxf(x, ShuffleXor(x, kRowLaneBit));
  return fmaxf(x, ShuffleXor(x, 2 * kRowLaneBit));
}

JK_DEVICE float RowSum(float x) {
  x += ShuffleXor(x, kRowLaneBit);
  return x + ShuffleXor(x, 2 * kRowLaneBit);
}

struct Accumulator {
  float x[kLaneElements];
};

// An operand of 16-bit floats, two to a register.
template <typename T>
struct Tile {
  uint32_t pairs[kLanePairs];
};

// A float32 operand is the exact sum of three bfloat16 ones, largest first.
template <>
struct Tile<float> {
  Tile<BFloat16> terms[3];
};

template <typename T>
JK_DEVICE Tile<T> ToTile(Accumulator values) {
  Tile<T> tile;
#pragma unroll
  for (int i = 0; i < kLanePairs; ++i) {
    float low = values.x[2 * i], high = values.x[2 * i + 1];
    if constexpr (std::is_same_v<T, float>) {
#pragma unroll
      for (auto& term : tile.terms) {
        const uint32_t pair = term.pairs[i] = PackPair<BFloat16>(low, high);
        low -= BitCast<float>(pair << 16);
        high -= BitCast<float>(pair & 0xffff0000u);
      }
    } else {
      tile.pairs[i] = PackPair<T>(low, high);
    }
  }
  return tile;
}

// Eight adjacent values of each of a lane's rows, as its part of tile `half` of two.
JK_DEVICE Tile<BFloat16> HalfOf(const Packed<BFloat16, 8>* rows, int half) {
  Tile<BFloat16> tile;
#pragma unroll
  for (int slot = 0; slot < kLaneRows; ++slot) {
    tile.pairs[slot] = rows[slot].words[2 * half];
    tile.pairs[slot + kLaneRows] = rows[slot].words[2 * half + 1];
  }
  return tile;
}

// A lane's two pairs of a row, as four adjacent 16-bit values from QuadColumn() on, so that a store
// fills whole sectors of the cache. On NVIDIA's layout, neighbours swap a pair for that.
template <typename T>
JK_DEVICE Packed<T, 4> ToQuad(uint32_t left, uint32_t right) {
  if constexpr (kWarpSize != 32) return {{left, right}};
  const bool is_odd = Lane() % 2;
  const uint32_t other = ShuffleXor(is_odd ? left : right, 1);
  return {{is_odd ? other : left, is_odd ? right : other}};
}

// An odd lane's quad ends with its own right pair, which starts 8 columns after its left one.
JK_DEVICE int QuadColumn() { return TileColumn(0) + (kWarpSize == 32 && Lane() % 2 ? 8 - 2 : 0); }

// c += a · bᵀ. Every lane of the warp must call it. If kNarrow, c's last 8 columns may be left.
template <typename T, bool kNarrow = false>
JK_DEVICE void Mma(Accumulator& c, const Tile<T>& a, const Tile<T>& b) {
  if constexpr (std::is_same_v<T, float>) {
    // The products left out are below 2^-24 of the result. The matrix units truncate their sums,
    // which would bias a long accumulation, so the running sum is kept outside them.
    Accumulator product = {};
#pragma unroll
    for (int order = 2; order >= 0; --order) {
#pragma unroll
      for (int i = 0; i <= order; ++i) Mma(product, a.terms[i], b.terms[order - i]);
    }
#pragma unroll
    for (int e = 0; e < kLaneElements; ++e) c.x[e] += product.x[e];
  } else {
#if defined(__CUDA_ARCH__)
#define JK_MMA(type)                                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                    \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                    \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                          \
      : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "r"(b.pairs[half]), \
        "r"(b.pairs[half + 2]))
#pragma unroll
    for (int half = 0; half < 2 - kNarrow; ++half) {
      float* d = c.x + 4 * half;
      if constexpr (std::is_same_v<T, BFloat16>) {
        JK_MMA("bf16");
      } else {
        JK_MMA("f16");
      }
    }
#undef JK_MMA
#elif defined(__HIP_DEVICE_COMPILE__)
    // MFMA's result is laid out as the transpose of its first operand, so compute cᵀ += b · aᵀ.
    using Floats = float __attribute__((ext_vector_type(4)));
    using Shorts = short __attribute__((ext_vector_type(4)));
    using Halves = _Float16 __attribute__((ext_vector_type(4)));
    Floats d = BitCast<Floats>(c);
    if constexpr (std::is_same_v<T, BFloat16>) {
      d = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(BitCast<Shorts>(b), BitCast<Shorts>(a), d, 0, 0,
                                                    0);
    } else {
      d = __builtin_amdgcn_mfma_f32_16x16x16f16(BitCast<Halves>(b), BitCast<Halves>(a), d, 0, 0, 0);
    }
    c = BitCast<Accumulator>(d);
#elif defined(JK_EMULATOR)
    if constexpr (kWarpSize == 32) {
      for (int half = 0; half < 2 - kNarrow; ++half) {
        const uint32_t columns[] = {b.pairs[half], b.pairs[half + kLanePairs / 2]};
        emulator::MmaM16N8K16<T>(c.x + 4 * half, a.pairs, columns);
      }
    } else {
      emulator::Mfma16x16x16<T>(c.x, b.pairs, a.pairs);
    }
#endif
  }
}

// Which operand of Mma a tile is loaded for; kRightTransposed swaps rows and columns on the way.
enum class Side { kLeft, kRight, kRightTransposed };

// Loads a tile of 16-bit elements from shared memory. `at(row, column)` is an element's address;
// each run of eight columns is contiguous and 16-byte aligned.
template <typename T, Side kSide, typename Address>
JK_DEVICE Tile<T> LoadTile(Address at) {
  Tile<T> tile;
#if defined(__CUDA_ARCH__)
  // The tensor cores want each half of a right operand in consecutive registers.
  const int lane = Lane();
  const uint32_t address =
      __cvta_generic_to_shared(kSide == Side::kRight ? at(lane % 8 + lane / 16 * 8, lane & 8)
                                                     : at(lane % 16, lane / 16 * 8));
  constexpr int kSecond = kSide == Side::kLeft ? 1 : 2;
#define JK_LDMATRIX(modifier)                                                                   \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];"   \
               : "=r"(tile.pairs[0]), "=r"(tile.pairs[kSecond]), "=r"(tile.pairs[3 - kSecond]), \
                 "=r"(tile.pairs[3])                                                            \
               : "r"(address)                                                                   \
               : "memory")
  if constexpr (kSide == Side::kRightTransposed) {
    JK_LDMATRIX(".trans");
  } else {
    JK_LDMATRIX("");
  }
#undef JK_LDMATRIX
#else
#pragma unroll
  for (int i = 0; i < kLanePairs; ++i) {
    const int row = TileRow(RowSlot(2 * i)), column = TileColumn(2 * i);
    if constexpr (kSide == Side::kRightTransposed) {
      tile.pairs[i] = *reinterpret_cast<const uint16_t*>(at(column, row)) |
                      uint32_t{*reinterpret_cast<const uint16_t*>(at(column + 1, row))} << 16;
    } else {
      tile.pairs[i] = *reinterpret_cast<const uint32_t*>(at(row, column));
    }
  }
#endif
  return tile;
}

// Bytes kLow and kHigh of `word`, as FP8 values, widened exactly to a pair of float16. They are
// one half of it, or its even or its odd bytes.
template <typename T, int kLow, int kHigh>
JK_DEVICE uint32_t WidenPair(uint32_t word) {
  constexpr bool kFnuz = std::is_same_v<T, Fp8Fnuz>;
#if __CUDA_ARCH__ >= 890
  if constexpr (!kFnuz) {
    uint32_t pair;
    const uint32_t halves = kHigh == kLow + 1 ? word : __byte_perm(word, 0, 0x3120);
    if constexpr (kLow == 0) {
      asm("{.reg .b16 a, b; mov.b32 {a, b}, %1; cvt.rn.f16x2.e4m3x2 %0, a;}"
          : "=r"(pair)
          : "r"(halves));
    } else {
      asm("{.reg .b16 a, b; mov.b32 {a, b}, %1; cvt.rn.f16x2.e4m3x2 %0, b;}"
          : "=r"(pair)
          : "r"(halves));
    }
    return pair;
  }
#endif
  // Put the fields where float16 has them, then correct the exponent's bias by a product, which
  // also normalises subnormals.
  const uint32_t bytes = (word >> 8 * kLow & 0xff) << 8 | (word >> 8 * kHigh) << 24;
  const uint32_t sign = bytes & 0x80008000u, magnitude = bytes & 0x7f007f00u;
  const uint32_t nan =
      kFnuz ? sign & ~(magnitude + 0x7f007f00u) : (magnitude + 0x01000100u) & 0x80008000u;
  uint32_t pair = sign | magnitude >> 1 | (nan >> 15) * 0x7e00;
  constexpr uint32_t kBias = kFnuz ? 0x58005800 : 0x5c005c00;  // 2^7 or 2^8, twice
#if defined(__CUDA_ARCH__)
  asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(kBias));
#elif defined(__HIP_DEVICE_COMPILE__)
  using Halves = _Float16 __attribute__((ext_vector_type(2)));
  pair = BitCast<uint32_t>(BitCast<Halves>(pair) * BitCast<Halves>(kBias));
#else
  const auto widen = [](uint32_t bits) { return ToFloat(BitCast<Float16>(uint16_t(bits))); };
  pair = PackPair<Float16>(widen(pair) * widen(kBias), widen(pair >> 16) * widen(kBias));
#endif
  return pair;
}

}  // namespace jk::gpu
