// The delta rule on the CPU goes token by token, since a chunked form has no fewer multiplications.
// A state's columns are independent, so it takes a band of them at a time, which stays in L1.
#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/math.h"
#include "ops/gated_delta_rule/gated_delta_rule.h"

namespace jk::cpu {

inline constexpr int kBandVectors = 4, kBandColumns = kBandVectors * kLanes;
static_assert(kDeltaCpuColumns % kBandColumns == 0);

// A band's part of a value.
struct Columns {
  Floats v[kBandVectors];

  JK_INLINE static Columns Read(AnyFloats from, int64_t at, int count) {
    Columns columns = {};
    ForVectors(count,
               [&](int64_t i, auto n) JK_LAMBDA { columns.v[i / kLanes] = Load(from, at + i, n); });
    return columns;
  }

  void Write(DType dtype, void* to, int64_t at, int count) const {
    VisitFloat(dtype, [&](auto type) JK_LAMBDA {
      ForVectors(count, [&](int64_t i, auto n) JK_LAMBDA {
        Store(static_cast<decltype(type)*>(to) + at + i, v[i / kLanes], n);
      });
    });
  }

  JK_INLINE Columns operator*(float factor) const {
    return {v[0] * factor, v[1] * factor, v[2] * factor, v[3] * factor};
  }
  JK_INLINE Columns operator+(const Columns& b) const {
    return {v[0] + b.v[0], v[1] + b.v[1], v[2] + b.v[2], v[3] + b.v[3]};
  }
  // The lanes add up to the dot product.
  JK_INLINE Floats Times(const Columns& b) const {
    return v[0] * b.v[0] + v[1] * b.v[1] + v[2] * b.v[2] + v[3] * b.v[3];
  }
};

// A query or key, with zeros up to whole vectors.
struct alignas(Floats) Head {
  float x[kMaxDeltaKeyDim];

  JK_INLINE float Dot(const Head& other, int dim) const {
    Floats sum = {};
    for (int i = 0; i < dim; i += kLanes) sum += Load(x + i) * Load(other.x + i);
    return Sum(sum);
  }

  // Normalises it if the call asks, and returns the factor that did so.
  float Read(const DeltaArgs& args, const void* from, int64_t at, float scale) {
    ForVectors(args.key_dim, [&](int64_t i, auto n) JK_LAMBDA {
      Store(x + i, Load(AnyFloats{from, args.dtype}, at + i, n));
    });
    const float r =
        args.normalizes ? 1 / std::sqrt(Dot(*this, args.key_dim) + kDeltaNormEpsilon) : 1;
    for (int i = 0; i < args.key_dim; i += kLanes) Store(x + i, Load(x + i) * (r * scale));
    return r;
  }
};

// A band of a state.
struct StateBand {
  Columns rows[kMaxDeltaKeyDim];

  void Clear(int dim) { std::fill_n(rows, dim, Columns{}); }

  // From [key_dim, value_dim], or zeros if that is null.
  void Read(const DeltaArgs& args, const float* from, int64_t at, int count) {
    if (!from) return Clear(args.key_dim);
    for (int d = 0; d < args.key_dim; ++d, at += args.value_dim)
      rows[d] = Columns::Read({from}, at, count);
  }

  void Write(const DeltaArgs& args, float* to, int64_t at, int count) const {
    for (int d = 0; to && d < args.key_dim; ++d, at += args.value_dim) {
      ForVectors(count, [&](int64_t i, auto n)
                            JK_LAMBDA { Store(to + at + i, rows[d].v[i / kLanes], n); });
    }
  }
};

// S = decay S + k stepᵀ. One pass over S does this for a token, and reads S for the next.
struct Update {
  const Head* k = nullptr;  // null for none
  float decay;
  Columns step;

  // Calls read(d, row) on each row of the result.
  template <typename Reader>
  JK_INLINE void Apply(StateBand& state, int dim, Reader read) const {
    if (!k) {
      for (int d = 0; d < dim; ++d) read(d, state.rows[d]);
      return;
    }
    const Update own = *this;  // which the stores cannot alias
    for (int d = 0; d < dim; ++d) {
      const Columns row = state.rows[d] * own.decay + own.step * own.k->x[d];
      state.rows[d] = row, read(d, row);
    }
  }

  void Apply(StateBand& state, int dim) const {
    Apply(state, dim, [](int, const Columns&) {});
  }
};

}  // namespace jk::cpu
