// A thread takes whole rows, which stay in its cache from one pass to the next.
#include "cpu/math.h"
#include "cpu/threads.h"
#include "ops/logprobs/logprobs.h"

namespace jk {
namespace {

using namespace cpu;

constexpr int kPiece = 2048;  // Sums this long stay accurate in float32.

class Row {
 public:
  Row(const LogprobsArgs& args, int64_t row)
      : args_(args), row_(row), x_(args.logits + row * args.width), rate_(args.Rate(row)) {
    Floats largest = Splat(-Infinity()), other = largest;  // two chains, to hide latency
    ForVectors(args.width, [&](int64_t i, auto count) JK_LAMBDA {
      other =
          std::exchange(largest, Larger(Padded(Load(x_ + i, count), count, -Infinity()), other));
    });
    max_ = Capped(Splat(Largest(Larger(largest, other))))[0];
  }

  RowGradient Measure() const {
    double total = 0, first = 0, second = 0;
    for (int64_t start = 0; start < args_.width; start += kPiece) {
      Floats sums[3] = {};
      ForVectors(Min<int64_t>(kPiece, args_.width - start), [&](int64_t i, auto count) JK_LAMBDA {
        const Floats d =
            Padded(Exponent(Capped(Load(x_ + start + i, count))), count, kLowestExponent);
        const Floats e = Exp(d);
        sums[0] += e, sums[1] += e * d, sums[2] += e * d * d;
      });
      total += Sum(sums[0]), first += Sum(sums[1]), second += Sum(sums[2]);
    }
    const int32_t target = args_.targets[row_];
    const float capped = InRange(target, args_.width) ? Capped(Splat(x_[target]))[0] : 0;
    return args_.Finish(row_, {max_, float(total), float(first), float(second)}, capped, true);
  }

  template <typename T>
  void WriteGradient(RowGradient gradient) const {
    T* out = static_cast<T*>(args_.logits_grad) + row_ * args_.width;
    const int32_t target = args_.targets[row_];
    const float inverse_cap = args_.softcap ? 1 / args_.softcap : 0;
    const Row self = *this;  // which no store can change
    ForVectors(args_.width, [&](int64_t i, auto count) JK_LAMBDA {
      const Floats c = self.Capped(Load(self.x_ + i, count)), d = self.Exponent(c),
                   t = c * inverse_cap;
      Floats sum = Exp(d) * (gradient.constant + gradient.slope * d);
      sum += LaneIds() + int32_t(i) == target ? Splat(gradient.target) : Floats{};
      Store(out + i, inverse_cap ? sum * self.rate_ * (1.0f - t * t) : sum * self.rate_, count);
    });
  }

 private:
  JK_INLINE Floats Capped(Floats x) const { return cap_ ? Tanh(x * (1 / cap_)) * cap_ : x; }
  JK_INLINE Floats Exponent(Floats c) const {
    return Larger(Splat(kLowestExponent), (c - max_) * rate_);
  }

  const LogprobsArgs& args_;
  int64_t row_;
  const float* x_;
  float rate_, cap_ = args_.softcap, max_;
};

}  // namespace

void HeadLogprobs(const Device&, const HeadArgs&) {
  Require(false, "the CPU forms logits with `linear`");
}

void Logprobs(const Device& device, const LogprobsArgs& args) {
  ParallelFor(device, args.rows, 2 * args.width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const Row row(args, i);
      const RowGradient gradient = row.Measure();
      if (!args.logits_grad) continue;
      VisitFloat(args.grad_dtype, [&](auto type) { row.WriteGradient<decltype(type)>(gradient); });
    }
  });
}

}  // namespace jk
