#include <algorithm>
#include <array>
#include <numeric>

#include "cpu/math.h"
#include "cpu/threads.h"
#include "ops/argmax/cpu.h"
#include "ops/sample/selection.h"

namespace jk {
namespace {

using namespace cpu;
using namespace selection;

struct Histogram : std::array<uint64_t, kBins> {
  void Clear() { fill(0); }
  void Add(int bin, uint64_t n) { (*this)[bin] += n; }
  void Accumulate() { std::partial_sum(begin(), end(), begin()); }
  int Reaching(uint64_t sum) const { return std::lower_bound(begin(), end() - 1, sum) - begin(); }
};

// For whole vectors. Not inlined, so that every pass rounds a token's mass alike.
__attribute__((noinline)) void Weigh(const float* depths, int count, float top_mass,
                                     float* masses) {
  for (int i = 0; i < count; i += kLanes) {
    Store(masses + i, Exp(Load(depths + i) * -0.693147181f) * top_mass);
  }
}

// Tokens on their way from vectors to the histograms.
struct Batch {
  static constexpr int kSize = 256;
  float depths[kSize], masses[kSize];
  int32_t bins[kSize];
  int size = 0;
};

// The Team that selection.h describes, of one thread.
class Row {
 public:
  Row(const SampleArgs& args, int64_t row)
      : logits_(args.logits), start_(row * args.width), width_(args.width) {
    Floats bottom = Splat(Infinity());
    ForLogits([&](int64_t, Floats v)
                  JK_LAMBDA { bottom = Smaller(v > -Infinity() ? v : Splat(Infinity()), bottom); });
    rule = Rule(args, row, FirstRank(logits_, start_, 0, width_), -Largest(-bottom));
  }

  void Tally() {
    counts.Clear(), masses.Clear();
    min_p_mass = 0;
    const Rule rule = this->rule;  // a copy, which the stores below cannot alias
    Batch batch;
    int last_bin = kBins - 1;  // Once earlier bins hold top_k tokens, later ones do not matter.
    ForLogits([&](int64_t, Floats v) JK_LAMBDA {
      const Floats depths = rule.Depth(v);
      const Ints bins = Bins(rule, depths), live = (bins >= 0) & (bins <= last_bin);
      if (!AnyLane(live)) return;
      Store(batch.depths + batch.size, live ? depths : Splat(Infinity()));
      const Ints places = live ? bins : LaneIds();  // Adding nothing to one bin would still queue.
      std::memcpy(batch.bins + batch.size, &places, sizeof(places));
      if ((batch.size += kLanes) < Batch::kSize) return;
      Add(batch);
      if (rule.top_k) last_bin = BinOfCount(rule.top_k);
    });
    Add(batch);
    counts.Accumulate(), masses.Accumulate();
  }

  void Focus(int bin) { bin_ = bin, listed_ = 0; }

  // The first visit scans the row, and lists the tokens for later ones if they fit.
  template <typename Body>
  void ForFocused(Body body) {
    if (listed_ > 0 && listed_ <= list_.size()) {
      for (size_t i = 0; i < listed_; ++i) body(list_[i].rank, list_[i].mass);
      return;
    }
    listed_ = 0;
    const int bin = bin_;
    const Rule rule = this->rule;
    ForLogits([&](int64_t i, Floats v) JK_LAMBDA {
      const Ints wanted = Bins(rule, rule.Depth(v)) == bin;
      if (!AnyLane(wanted)) return;
      float shares[kLanes];
      Store(shares, rule.Depth(v));
      Weigh(shares, kLanes, rule.top_mass, shares);
      for (int lane = 0; lane < kLanes; ++lane) {
        if (!wanted[lane]) continue;
        Listed& token = list_[listed_++ % list_.size()];
        token = {RankOf(v[lane], i + lane), static_cast<uint64_t>(shares[lane])};
        body(token.rank, token.mass);
      }
    });
  }
  uint64_t Least(uint64_t n) const { return n; }
  uint64_t Sum(uint64_t n) const { return n; }

  Rule rule;
  Histogram counts, masses, fine;
  uint64_t min_p_mass;

 private:
  struct Listed {
    Rank rank;
    uint64_t mass;
  };

  __attribute__((noinline)) void Add(Batch& batch) {
    const int size = std::exchange(batch.size, 0);
    Weigh(batch.depths, size, rule.top_mass, batch.masses);
    const float min_p_depth = rule.min_p_depth;
    uint64_t kept = 0;
    for (int i = 0; i < size; ++i) {
      const int64_t mass = batch.masses[i];
      masses.Add(batch.bins[i], mass);
      kept += mass & -int64_t{batch.depths[i] <= min_p_depth};
    }
    min_p_mass += kept;
    if (!rule.top_k) return;
    for (int i = 0; i < size; ++i) counts.Add(batch.bins[i], batch.masses[i] > 0);
  }

  // While counts are not yet running sums.
  int BinOfCount(uint64_t count) const {
    int bin = 0;
    for (uint64_t sum = counts[0]; sum < count && bin < kBins - 1;) sum += counts[++bin];
    return bin;
  }

  // -1 for a token without mass.
  static JK_INLINE Ints Bins(const Rule& rule, Floats depths) {
    const Floats bins = Smaller(depths * rule.bins_per_depth, Splat(kBins - 1));
    return __builtin_convertvector(bins, Ints) | ~(depths <= rule.deepest);
  }

  template <typename Body>
  JK_INLINE void ForLogits(Body body) const {
    const AnyFloats logits = logits_;
    const int64_t start = start_;
    ForVectors(width_, [&](int64_t i, auto count) JK_LAMBDA {
      body(i, Padded(Load(logits, start + i, count), count, -Infinity()));
    });
  }

  AnyFloats logits_;
  int64_t start_, width_;
  std::array<Listed, 1024> list_;
  size_t listed_ = 0;
  int bin_ = -1;
};

}  // namespace

void Sample(const Device& device, const SampleArgs& args) {
  ParallelFor(device, args.rows, 4 * (args.width + kBins), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      Row row(args, i);
      if (!row.rule.greedy) row.Tally();
      args.ids[i] = row.rule.greedy ? PlaceOf(row.rule.first) : Draw(row);
    }
  });
}

}  // namespace jk
