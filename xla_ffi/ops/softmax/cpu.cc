#include <cmath>

#include "cpu/math.h"
#include "cpu/threads.h"
#include "ops/softmax/softmax.h"

namespace jk {
namespace {

using namespace cpu;

// One piece of one row, which stays in the first-level cache.
template <typename T>
class Piece {
 public:
  Piece(const SoftmaxArgs& args, int64_t row, int64_t piece) : args_(args) {
    const int64_t begin = piece * kSoftmaxPiece, start = row * args.width + begin;
    width_ = Min<int64_t>(kSoftmaxPiece, args.width - begin);
    visible_ = Max<int64_t>(Min(width_, args.Visible(row) - begin), 0);
    x_ = static_cast<const T*>(args.x) + start;
    y_grad_ = args.y_grad ? static_cast<const T*>(args.y_grad) + start : nullptr;
    out_ = static_cast<T*>(args.out) + start;
  }

  float Largest() const {
    const float sign = args_.sign;
    Floats largest = Splat(-Infinity()), other = largest;  // two chains, to hide latency
    ForVectors(visible_, [&](int64_t i, auto count) JK_LAMBDA {
      const Floats z = Padded(Load(x_ + i, count) * sign, count, -Infinity());
      other = std::exchange(largest, Larger(z, other));
    });
    return cpu::Largest(Larger(largest, other));
  }

  SoftmaxSums Exponentiate(float max) {
    SoftmaxSums sums{max, 0, 0};
    const float sign = args_.sign, rate = args_.rate, origin = sums.origin();
    const T* x = x_;
    Floats total{};
    ForVectors(visible_, [&](int64_t i, auto count) JK_LAMBDA {
      const Floats e = Padded(Exp((Load(x + i, count) * sign - origin) * rate), count, 0);
      Store(e_ + i, e);
      total += e;
    });
    sums.total = Sum(total);
    if (y_grad_) {
      sums.dot = SumVectors(visible_, [&](int64_t i, auto count) JK_LAMBDA {
        return Load(e_ + i) * Load(y_grad_ + i, count);
      });
    }
    return sums;
  }

  void Write(SoftmaxSums row) const {
    const float factor = (y_grad_ ? args_.scale : 1) / row.total, mean = row.dot / row.total;
    const T* y_grad = y_grad_;
    T* out = out_;
    ForVectors(visible_, [&](int64_t i, auto count) JK_LAMBDA {
      const Floats y = Load(e_ + i) * factor;
      Store(out + i, y_grad ? y * (Load(y_grad + i, count) - mean) : y, count);
    });
    std::memset(out + visible_, 0, (width_ - visible_) * sizeof(T));
  }

  void ScaleOutput(float factor) const {
    T* out = out_;
    ForVectors(visible_, [&](int64_t i, auto count)
                             JK_LAMBDA { Store(out + i, Load(out + i, count) * factor, count); });
  }

 private:
  const SoftmaxArgs& args_;
  int64_t width_, visible_;
  const T *x_, *y_grad_;
  T* out_;
  alignas(Floats) float e_[kSoftmaxPiece];
};

SoftmaxSums Merge(const SoftmaxSums* pieces, int64_t count, float rate) {
  SoftmaxSums row{-Infinity(), 0, 0};
  for (int64_t i = 0; i < count; ++i) row.max = Max(row.max, pieces[i].max);
  double total = 0, dot = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double factor = std::exp((pieces[i].max - row.origin()) * rate);
    total += pieces[i].total * factor, dot += pieces[i].dot * factor;
  }
  return {row.max, static_cast<float>(total), static_cast<float>(dot)};
}

template <typename T>
void Run(const Device& device, const SoftmaxArgs& args) {
  const int64_t pieces = args.pieces(), cost = 2 * Min<int64_t>(args.width, kSoftmaxPiece);
  // A float32 y can hold e between the passes, which saves computing it again.
  const bool keep_e = std::is_same_v<T, float> && !args.y_grad;
  const auto measure = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      Piece<T> piece(args, i / pieces, i % pieces);
      const SoftmaxSums sums = piece.Exponentiate(piece.Largest());
      if (pieces > 1) args.partials[i] = sums;
      if (pieces == 1 || keep_e) piece.Write(pieces == 1 ? sums : SoftmaxSums{0, 1, 0});
    }
  };
  const auto finish = [&](int64_t begin, int64_t end) {
    SoftmaxSums row{};
    for (int64_t i = begin; i < end; ++i) {
      if (i == begin || i % pieces == 0) {
        row = Merge(args.partials + (i - i % pieces), pieces, args.rate);
      }
      Piece<T> piece(args, i / pieces, i % pieces);
      if (keep_e) {
        piece.ScaleOutput(std::exp((args.partials[i].max - row.origin()) * args.rate) / row.total);
      } else {
        piece.Exponentiate(row.max);
        piece.Write(row);
      }
    }
  };
  if (pieces > 1 && args.rows >= 4 * ThreadCount(device)) {  // Then a row stays in the cache.
    return ParallelFor(device, args.rows, cost * pieces, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin * pieces; i < end * pieces; i += pieces) {
        measure(i, i + pieces), finish(i, i + pieces);
      }
    });
  }
  ParallelFor(device, args.rows * pieces, cost, measure);
  if (pieces > 1) ParallelFor(device, args.rows * pieces, cost, finish);
}

}  // namespace

void Softmax(const Device& device, const SoftmaxArgs& args) {
  VisitFloat(args.dtype, [&](auto type) { Run<decltype(type)>(device, args); });
}

}  // namespace jk
