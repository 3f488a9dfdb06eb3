// Wide loads and stores that convert to and from float.
#pragma once

#include "gpu/vendor.h"

namespace jk::gpu {

// N adjacent elements as they lie in memory, moved by instructions of up to 16 bytes.
template <typename T, int N>
struct alignas(Min<size_t>(sizeof(T) * N, 16)) Packed {
  static constexpr int kBytes = sizeof(T) * N;
  using Word =
      std::conditional_t<kBytes == 1, uint8_t, std::conditional_t<kBytes == 2, uint16_t, uint32_t>>;
  Word words[kBytes / sizeof(Word)];
};

template <int N>
struct Floats {
  float values[N];
  JK_DEVICE float& operator[](int i) { return values[i]; }
  JK_DEVICE float operator[](int i) const { return values[i]; }
};

template <int N>
JK_DEVICE Floats<N> Splat(float x) {
  Floats<N> v;
#pragma unroll
  for (int i = 0; i < N; ++i) v[i] = x;
  return v;
}

template <typename T, int N>
JK_DEVICE Floats<N> Unpack(const Packed<T, N>& packed) {
  Floats<N> v;
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (int i = 0; i < N; ++i) v[i] = BitCast<float>(packed.words[i]);
  } else {
    constexpr int kPerWord = 4 / sizeof(T);
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const float2 pair = UnpackPair<T>(packed.words[i / kPerWord] >> (i % kPerWord * 8));
      v[i] = pair.x;
      if constexpr (N > 1) v[i + 1] = pair.y;
    }
  }
  return v;
}

template <typename T, int N>
JK_DEVICE Packed<T, N> Pack(const Floats<N>& v) {
  Packed<T, N> packed = {};
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (int i = 0; i < N; ++i) packed.words[i] = BitCast<uint32_t>(v[i]);
  } else {
    constexpr int kPerWord = 4 / sizeof(T);
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      packed.words[i / kPerWord] |= PackPair<T>(v[i], v[N > 1 ? i + 1 : i]) << (i % kPerWord * 8);
    }
  }
  return packed;
}

// Addresses must be aligned as Packed<T, N> is.
template <int N, typename T>
JK_DEVICE Packed<T, N> LoadPacked(const T* from) {
  return *reinterpret_cast<const Packed<T, N>*>(from);
}

template <int N, typename T>
JK_DEVICE void StorePacked(T* to, const Packed<T, N>& packed) {
#if defined(__CUDA_ARCH__)  // nvcc may otherwise store a word at a time.
  if constexpr (sizeof(packed) % 16 == 0) {
#pragma unroll
    for (int i = 0; i < sizeof(packed) / 16; ++i) {
      const uint32_t* words = packed.words + 4 * i;
      reinterpret_cast<uint4*>(to)[i] = make_uint4(words[0], words[1], words[2], words[3]);
    }
    return;
  }
#endif
  *reinterpret_cast<Packed<T, N>*>(to) = packed;
}

// Eight bytes to global memory. nvcc would give each such store a branch and its own address.
template <int N, typename T>
JK_DEVICE void StoreIf(bool wanted, T* array, int64_t index, const Packed<T, N>& packed) {
  static_assert(sizeof(packed) == 8);
#if defined(__CUDA_ARCH__)
  asm volatile(
      "{.reg .pred p; .reg .b64 at; setp.ne.b32 p, %0, 0; add.s64 at, %1, %2;"
      " @p st.global.v2.b32 [at], {%3, %4};}" ::"r"(int{wanted}),
      "l"(array), "l"(index * sizeof(T)), "r"(packed.words[0]), "r"(packed.words[1]));
#else
  if (wanted) StorePacked(array + index, packed);
#endif
}

template <int N, typename T>
JK_DEVICE Floats<N> Load(const T* from) {
  return Unpack(LoadPacked<N>(from));
}

template <int N, typename T>
JK_DEVICE void Store(T* to, const Floats<N>& v) {
  StorePacked(to, Pack<T>(v));
}

// N elements of an AnyFloats, read but not yet converted, so that other loads can start meanwhile.
template <int N>
class Fetched {
  static constexpr int kHalf = Max(N / 2, 1);
  Packed<float, kHalf> low_ = {}, high_ = {};  // A 16-bit type fills only the first.

  template <typename T>
  JK_DEVICE Floats<N> As() const {
    Packed<T, N> packed;
#pragma unroll
    for (int i = 0; i < sizeof(packed.words) / sizeof(packed.words[0]); ++i) {
      packed.words[i] = (i < kHalf ? low_ : high_).words[i % kHalf];
    }
    return Unpack(packed);
  }

 public:
  JK_DEVICE void Read(AnyFloats from, int64_t i) {
    if constexpr (N == 1) {
      low_.words[0] = BitCast<uint32_t>(from[i]);
    } else {
      const bool wide = from.dtype == DType::kFloat32;
      const float* at = static_cast<const float*>(from.data) + (wide ? i : i >> 1);
      low_ = LoadPacked<kHalf>(at);
      if (wide) high_ = LoadPacked<kHalf>(at + kHalf);
    }
  }

  JK_DEVICE Floats<N> Convert(DType dtype) const {
    if (N == 1 || dtype == DType::kFloat32) return As<float>();
    return dtype == DType::kBFloat16 ? As<BFloat16>() : As<Float16>();
  }
};

template <int N>
JK_DEVICE Floats<N> Load(AnyFloats from, int64_t i) {
  if (from.dtype == DType::kFloat32) return Load<N>(static_cast<const float*>(from.data) + i);
  if (from.dtype == DType::kBFloat16) return Load<N>(static_cast<const BFloat16*>(from.data) + i);
  return Load<N>(static_cast<const Float16*>(from.data) + i);
}

JK_DEVICE void StoreElement(void* to, DType dtype, int64_t i, float x) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(to)[i] = x;
  } else {
    static_cast<uint16_t*>(to)[i] =
        dtype == DType::kFloat16 ? PackPair<Float16>(x, x) : PackPair<BFloat16>(x, x);
  }
}

template <int N>
JK_DEVICE float Dot(const Floats<N>& a, const Floats<N>& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) sum += a[i] * b[i];
  return sum;
}

template <int N>
JK_DEVICE Floats<N> operator+(Floats<N> a, const Floats<N>& b) {
#pragma unroll
  for (int i = 0; i < N; ++i) a[i] += b[i];
  return a;
}

template <int N>
JK_DEVICE Floats<N> operator*(Floats<N> a, const Floats<N>& b) {
#pragma unroll
  for (int i = 0; i < N; ++i) a[i] *= b[i];
  return a;
}

template <int N>
JK_DEVICE Floats<N> operator*(const Floats<N>& a, float b) {
  return a * Splat<N>(b);
}

// So that one reduction can carry several sums.
template <int N>
JK_DEVICE Floats<N> ShuffleXor(Floats<N> v, int mask) {
#pragma unroll
  for (int i = 0; i < N; ++i) v[i] = ShuffleXor(v[i], mask);
  return v;
}

// Ignores NaN, unless all are.
template <int N>
JK_DEVICE float LargestMagnitude(const Floats<N>& v) {
  float largest = fabsf(v[0]);
#pragma unroll
  for (int i = 1; i < N; ++i) largest = fmaxf(largest, fabsf(v[i]));
  return largest;
}

// Whether all of the pointers take 16-byte accesses. XLA's buffers do, but for slices of one.
template <typename... Pointers>
bool Aligned(Pointers... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % 16 == 0;
}

// For arrays whose rows are multiples of 16 bytes, so that every slice of them is aligned.
template <typename... Pointers>
void RequireAligned(Pointers... pointers) {
  Require(Aligned(pointers...), "a buffer is not aligned to 16 bytes");
}

}  // namespace jk::gpu
