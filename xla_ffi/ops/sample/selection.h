// Sampling without sorting, for the CPU and GPUs.
//
// Picture a row's tokens in a line, by rank. Each filter keeps a prefix of the line, and the draw
// is the token at a random point of the kept mass. So all that is needed is to find the token at
// which the running count or mass reaches a target: a histogram of the row gives its bin, and finer
// histograms of that bin's tokens give the token.
//
// Masses are integers. Their sums are exact, so the draw does not depend on the order of additions,
// or on how many threads, blocks or devices there are.
#pragma once

#include <math.h>

#include <cfloat>

#include "ops/argmax/argmax.h"
#include "ops/sample/sample.h"

namespace jk::selection {

inline constexpr int kBinBits = 10, kBins = 1 << kBinBits;

// For n > 0. With no two adjacent ones, the conversion cannot round up to a power of two.
JK_INLINE int BitWidth(uint64_t n) {
  const uint64_t top = n & ~(n >> 1);
  return (BitCast<uint32_t>(static_cast<float>(top)) >> 23) - 126;
}

// One row's options, clamped. A token lies Depth(logit) halvings below the most likely one, and
// has the mass top_mass / 2^depth.
struct Rule {
  Rank first;
  bool greedy;
  int mass_bits;
  float top, rate, top_mass;  // top_mass is 2^mass_bits
  uint64_t level_mass;        // what the row's mass is if all of its logits are equal, or else 0
  float deepest;              // Deeper tokens, and those of -inf, have no mass and are in no bin.
  float bins_per_depth, min_p_depth, top_p;
  uint32_t top_k, bits;  // top_k is 0 if off

  Rule() = default;
  // `bottom` is the least finite logit.
  JK_INLINE Rule(const SampleArgs& args, int64_t row, Rank first, float bottom)
      : first(first), top(ValueOf(first)), bits(args.bits[row]) {
    const float temperature = args.temperature ? args.temperature[row] : 1;
    const float min_p = args.min_p ? args.min_p[row] : 0;
    top_k = args.top_k ? Max(args.top_k[row], 0) : 0;
    top_p = args.top_p ? Max(args.top_p[row], 0.0f) : 1;
    greedy = !(temperature > 0) || top_k == 1 || !(fabsf(top) <= FLT_MAX);
    rate = fminf(kLog2E / temperature, FLT_MAX);
    min_p_depth = min_p > 0 ? -log2f(fminf(min_p, 1)) : Infinity();
    mass_bits = Min(40, 63 - BitWidth(args.width));
    top_mass = static_cast<float>(uint64_t{1} << mass_bits);
    level_mass = top == bottom ? uint64_t(args.width) << mass_bits : 0;
    deepest = mass_bits - 1;
    bins_per_depth = fminf((kBins - 1) / fminf(Depth(bottom), deepest), FLT_MAX);
  }

  template <typename Value>
  JK_INLINE Value Depth(Value logit) const {
    return (top - logit) * rate;
  }
  // These two give targets from 1 to `kept`, and never fall as `kept` rises.
  JK_INLINE uint64_t TopPTarget(uint64_t kept) const { return Share(top_p, kept); }
  JK_INLINE uint64_t DrawTarget(uint64_t kept) const { return Share((bits + 0.5) * 0x1p-32, kept); }

 private:
  static JK_INLINE uint64_t Share(double fraction, uint64_t whole) {
    const uint64_t share = static_cast<uint64_t>(ceil(fraction * static_cast<double>(whole)));
    return Max<uint64_t>(Min(share, whole), 1);
  }
};

// Below, `sums[bin]` is a running sum over the bins, through that one.
template <typename Sums>
JK_INLINE uint64_t Before(const Sums& sums, int bin) {
  return bin > 0 ? sums[bin - 1] : 0;
}

// A Team is one CPU thread, or a block of GPU threads that all make the same calls. It has:
//
//   rule, counts, masses   the row's rule and running sums; counts only if top_k is on
//   min_p_mass             the mass of the tokens that min_p keeps
//   Focus(bin)             picks a bin
//   ForFocused(body)       calls body(rank, mass) for each token of that bin, on some member
//   Least(n), Sum(n)       of every member's n
//   fine                   a spare histogram, with Clear(), Add(bin, n) and Accumulate()
//
// Reaching(target) is the first bin of a histogram whose running sum is at least that.

// The token of the focused bin at which the running count or mass reaches `target`.
template <typename Team>
JK_INLINE Rank Find(Team& team, bool by_count, uint64_t target) {
  for (Rank from = 0, to = kLastRank;;) {
    Rank first = kLastRank, last = 0;
    team.ForFocused([&](Rank rank, uint64_t) {
      if (from <= rank && rank <= to) first = Min(first, rank), last = Max(last, rank);
    });
    first = team.Least(first), last = ~team.Least(~last);
    if (first >= last) return first;

    const int shift = Max(BitWidth(last - first) - kBinBits, 0);
    team.fine.Clear();
    team.ForFocused([&](Rank rank, uint64_t mass) {
      if (rank < first || rank > last) return;
      team.fine.Add((rank - first) >> shift, by_count ? 1 : mass);
    });
    team.fine.Accumulate();
    const int part = team.fine.Reaching(target);
    target -= Before(team.fine, part);
    from = first + (Rank(part) << shift);
    to = from + Min((Rank{1} << shift) - 1, last - from);
  }
}

// The steps share one loop, so that a GPU fetches their instructions once.
template <typename Team>
JK_INLINE int32_t Draw(Team& team) {
  enum Step { kTopK, kTopP, kDraw };
  const Rule& rule = team.rule;
  uint64_t kept = team.masses[kBins - 1];
  // A row of equal logits, such as padding, is the slowest to search and needs no search.
  if (kept == rule.level_mass) return (rule.DrawTarget(kept) - 1) >> rule.mass_bits;
  const Step after_top_k = rule.top_p < 1 ? kTopP : kDraw;
  const bool top_k = rule.top_k > 0 && rule.top_k < team.counts[kBins - 1];
  for (Step step = top_k ? kTopK : after_top_k;; step = step == kTopK ? after_top_k : kDraw) {
    const auto& sums = step == kTopK ? team.counts : team.masses;
    const uint64_t target = step == kTopK   ? rule.top_k
                            : step == kTopP ? rule.TopPTarget(kept)
                                            : rule.DrawTarget(Min(kept, team.min_p_mass));
    const int bin = sums.Reaching(target);
    team.Focus(bin);
    const Rank found = Find(team, step == kTopK, target - Before(sums, bin));
    if (step == kDraw) return PlaceOf(found);

    uint64_t through_ties = 0;
    team.ForFocused([&](Rank rank, uint64_t mass) {
      if (rank >> 32 <= found >> 32) through_ties += mass;
    });
    kept = Before(team.masses, bin) + team.Sum(through_ties);
  }
}

// The bins that Draw may look into, from the running sums alone: it follows Draw's steps with
// bounds on `kept`. They seldom hold more than a few bins' worth of tokens.
class Forecast {
 public:
  Forecast() = default;
  template <typename Sums>
  JK_INLINE Forecast(const Rule& rule, const Sums& counts, const Sums& masses,
                     uint64_t min_p_mass) {
    uint64_t least = masses[kBins - 1], most = least;
    if (rule.top_k > 0 && rule.top_k < counts[kBins - 1]) {
      top_k_ = counts.Reaching(rule.top_k);
      least = Before(masses, top_k_) + 1, most = masses[top_k_];
    }
    if (rule.top_p < 1) {
      least = rule.TopPTarget(least);
      top_p_ = {masses.Reaching(least), masses.Reaching(rule.TopPTarget(most))};
      most = masses[top_p_.last];
    }
    draw_ = {masses.Reaching(rule.DrawTarget(Min(least, min_p_mass))),
             masses.Reaching(rule.DrawTarget(Min(most, min_p_mass)))};
  }

  JK_INLINE bool Has(int bin) const { return bin == top_k_ || top_p_.Has(bin) || draw_.Has(bin); }

 private:
  struct Bins {
    int first, last;
    JK_INLINE bool Has(int bin) const { return first <= bin && bin <= last; }
  };
  int top_k_ = kBins;
  Bins top_p_ = {kBins, kBins}, draw_;
};

}  // namespace jk::selection
