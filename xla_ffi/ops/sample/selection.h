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
  float top, rate, top_mass;
  float deepest;  // Deeper tokens, and those of -inf, have no mass and are in no bin.
  float bins_per_depth, min_p_depth, top_p;
  uint32_t top_k, bits;  // top_k is 0 if off

  Rule() = default;
  // `bottom` is the least finite logit. It only spreads the bins.
  JK_INLINE Rule(const SampleArgs& args, int64_t row, Rank first, float bottom)
      : first(first), top(ValueOf(first)), bits(args.bits[row]) {
    const float temperature = args.temperature ? args.temperature[row] : 1;
    const float min_p = args.min_p ? args.min_p[row] : 0;
    top_k = args.top_k ? Max(args.top_k[row], 0) : 0;
    top_p = args.top_p ? Max(args.top_p[row], 0.0f) : 1;
    greedy = !(temperature > 0) || top_k == 1 || !(fabsf(top) <= FLT_MAX);
    rate = fminf(1.44269504f / temperature, FLT_MAX);
    min_p_depth = min_p > 0 ? -log2f(fminf(min_p, 1)) : Infinity();
    const int mass_bits = Min(40, 63 - BitWidth(args.width));
    top_mass = static_cast<float>(uint64_t{1} << mass_bits);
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

template <typename Sums>
JK_INLINE int BinReaching(const Sums& sums, uint64_t target) {
  int bin = 0;
  for (int step = kBins / 2; step > 0; step /= 2) bin += sums[bin + step - 1] < target ? step : 0;
  return bin;
}

// A Team is one CPU thread, or a block of GPU threads that all make the same calls. It has:
//
//   rule, counts, masses   the row's rule and running sums; counts only if top_k is on
//   min_p_mass             the mass of the tokens that min_p keeps
//   ForBin(bin, body)      calls body(rank, mass) for each token of a bin, on some member
//   Least(n), Sum(n)       of every member's n
//   fine                   a spare histogram, with Clear(), Add(bin, n) and Accumulate()
struct Token {
  int bin;
  Rank rank;
};

// The first token at which the running count or mass reaches `target`.
template <typename Team>
JK_INLINE Token Find(Team& team, bool by_count, uint64_t target) {
  const auto& sums = by_count ? team.counts : team.masses;
  const int bin = BinReaching(sums, target);
  target -= Before(sums, bin);
  for (Rank from = 0, to = kLastRank;;) {
    Rank first = kLastRank, last = 0;
    team.ForBin(bin, [&](Rank rank, uint64_t) {
      if (from <= rank && rank <= to) first = Min(first, rank), last = Max(last, rank);
    });
    first = team.Least(first), last = ~team.Least(~last);
    if (first >= last) return {bin, first};

    const int shift = Max(BitWidth(last - first) - kBinBits, 0);
    team.fine.Clear();
    team.ForBin(bin, [&](Rank rank, uint64_t mass) {
      if (first <= rank && rank <= last)
        team.fine.Add((rank - first) >> shift, by_count ? 1 : mass);
    });
    team.fine.Accumulate();
    const int part = BinReaching(team.fine, target);
    target -= Before(team.fine, part);
    from = first + (Rank(part) << shift);
    to = from + Min((Rank{1} << shift) - 1, last - from);
  }
}

// The mass of the line through a token and those tied with it.
template <typename Team>
JK_INLINE uint64_t MassThrough(Team& team, Token token) {
  uint64_t sum = 0;
  team.ForBin(token.bin, [&](Rank rank, uint64_t mass) {
    if (rank >> 32 <= token.rank >> 32) sum += mass;
  });
  return Before(team.masses, token.bin) + team.Sum(sum);
}

template <typename Team>
JK_INLINE int32_t Draw(Team& team) {
  const Rule& rule = team.rule;
  uint64_t kept = team.masses[kBins - 1];
  if (rule.top_k > 0 && rule.top_k < team.counts[kBins - 1]) {
    kept = MassThrough(team, Find(team, true, rule.top_k));
  }
  if (rule.top_p < 1) kept = MassThrough(team, Find(team, false, rule.TopPTarget(kept)));
  return PlaceOf(Find(team, false, rule.DrawTarget(Min(kept, team.min_p_mass))).rank);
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
      top_k_ = BinReaching(counts, rule.top_k);
      least = Before(masses, top_k_) + 1, most = masses[top_k_];
    }
    if (rule.top_p < 1) {
      least = rule.TopPTarget(least);
      top_p_ = {BinReaching(masses, least), BinReaching(masses, rule.TopPTarget(most))};
      most = masses[top_p_.last];
    }
    draw_ = {BinReaching(masses, rule.DrawTarget(Min(least, min_p_mass))),
             BinReaching(masses, rule.DrawTarget(Min(most, min_p_mass)))};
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
