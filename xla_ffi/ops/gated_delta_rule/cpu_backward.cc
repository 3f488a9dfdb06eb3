// A first pass keeps the state at the start of each chunk. Then, from the last chunk to the first,
// the errors are recomputed, the state's gradient goes back through the chunk, and the state goes
// forward through it once more for the gradients that need both.
#include <atomic>
#include <new>

#include "cpu/threads.h"
#include "ops/gated_delta_rule/cpu.h"

namespace jk {
namespace {

using namespace cpu;

// sums[d] += factor times the sum of the lanes of parts[d].
JK_INLINE void AddRows(Floats* parts, int dim, float factor, Head& sums) {
  for (int d = 0; d < dim; d += kLanes) {
    const Floats totals = SumEach(*reinterpret_cast<Floats(*)[kLanes]>(parts + d));
    Store(sums.x + d, Load(sums.x + d) + (LaneIds() < dim - d ? totals * factor : Floats{}));
  }
}

// One key head of one row, with all of its value heads.
class Task {
 public:
  // For each band of each value head: the state at each chunk, and then its gradient.
  static int64_t Bands(const DeltaArgs& args) {
    return args.Group() * CeilDiv(args.value_dim, kBandColumns) * (Chunks(args) + int64_t{1});
  }

  Task(const DeltaBackwardArgs& args, int64_t index, StateBand* kept)
      : args_(args),
        span_(args.sequences.At(index / args.key_heads, false)),
        key_head_(index % args.key_heads),
        dim_(args.key_dim),
        kept_(kept) {}

  void Run() {
    const int chunks = Chunks(args_);
    ForBands([&](int64_t at, StateBand* kept) {
      kept[0].Read(args_, args_.initial, at, count_);
      kept[chunks].Read(args_, args_.final_grad, at, count_);
    });
    for (int chunk = 0; chunk + 1 < chunks; ++chunk) {
      ReadKeys(chunk);
      ForBands([&](int64_t, StateBand* kept) { FindErrors(kept[chunk + 1] = kept[chunk]); });
    }
    for (int chunk = chunks - 1; chunk >= 0; --chunk) {
      ReadKeys(chunk);
      std::fill_n(q_grads_, tokens_, Head{}), std::fill_n(k_grads_, tokens_, Head{});
      ForBands([&](int64_t, StateBand* kept) {
        StateBand state = kept[chunk];
        FindErrors(state), GoBack(kept[chunks]), GoForward(kept[chunk], kept[chunks]);
      });
      for (int t = 0; t < tokens_; ++t) {
        Finish(t, q_[t], q_grads_[t], q_norms_[t], args_.q_grad);
        Finish(t, k_[t], k_grads_[t], k_norms_[t], args_.k_grad);
      }
    }
    ForBands([&](int64_t at, StateBand* kept) {
      kept[chunks].Write(args_, args_.initial_grad, at, count_);
    });
  }

 private:
  static int Chunks(const DeltaArgs& args) {
    return Max(CeilDiv(args.sequences.tokens, kDeltaChunk), 1);
  }

  template <typename Body>
  void ForBands(Body body) {
    StateBand* kept = kept_;
    for (head_ = key_head_ * args_.Group(); head_ < (key_head_ + 1) * args_.Group(); ++head_) {
      for (int t = 0; t < tokens_; ++t) {
        const Gates gates = args_.GatesAt(Token(t), head_);
        decays_[t] = Restarts(t) ? 0 : std::exp(gates.g), betas_[t] = gates.beta;
      }
      for (column_ = 0; column_ < args_.value_dim; column_ += kBandColumns) {
        count_ = Min(args_.value_dim - column_, kBandColumns);
        body(args_.StateAt(span_, head_) + column_, kept);
        kept += Chunks(args_) + 1;
      }
    }
  }

  int64_t Token(int t) const { return span_.first + first_ + t; }
  bool Restarts(int t) const { return args_.sequences.Restarts(span_, first_ + t); }
  int64_t At(int t) const { return args_.OutAt(Token(t), head_) + column_; }
  Columns Read(const void* from, int t) const {
    return Columns::Read({from, args_.dtype}, At(t), count_);
  }
  // The bands of a head add up its gates' gradients.
  void AddToGate(float* gradients, int t, float value) const {
    float& sum = gradients[Token(t) * args_.value_heads + head_];
    sum = column_ ? sum + value : value;
  }

  void ReadKeys(int chunk) {
    first_ = chunk * kDeltaChunk, tokens_ = Min(span_.tokens - first_, kDeltaChunk);
    for (int t = 0; t < tokens_; ++t) {
      q_norms_[t] = q_[t].Read(args_, args_.q, args_.KeyAt(Token(t), key_head_), 1);
      k_norms_[t] = k_[t].Read(args_, args_.k, args_.KeyAt(Token(t), key_head_), 1);
    }
  }

  void FindErrors(StateBand& state) {
    Update pending;
    for (int t = 0; t < tokens_; ++t) {
      Columns by_key = {};
      const Head& k = k_[t];
      if (Restarts(t)) state.Clear(dim_), pending = {};
      pending.Apply(state, dim_,
                    [&](int d, const Columns& row) JK_LAMBDA { by_key = by_key + row * k.x[d]; });
      errors_[t] = Read(args_.v, t) + by_key * -decays_[t];
      pending = {&k, decays_[t], errors_[t] * betas_[t]};
    }
    pending.Apply(state, dim_);
  }

  void GoBack(StateBand& gradient) {
    Floats parts[kMaxDeltaKeyDim] = {};
    Update pending{&k_[0], 1, {}};
    const int dim = dim_;
    for (int t = tokens_ - 1; t >= 0; --t) {
      const Columns out_grad = out_grads_[t] = Read(args_.out_grad, t) * args_.scale;
      const Columns error = errors_[t], step = pending.step;
      const Head &q = q_[t], &k = k_[t], &later = t + 1 < tokens_ ? *pending.k : k;
      const float decay = pending.decay;
      Columns pull = {};
      for (int d = 0; d < dim; ++d) {
        const Columns row = gradient.rows[d] * decay + step * later.x[d] + out_grad * q.x[d];
        gradient.rows[d] = row, pull = pull + row * k.x[d], parts[d] = row.Times(error);
      }
      AddRows(parts, dim, betas_[t], k_grads_[t]);
      const float beta_grad = Sum(pull.Times(error));
      AddToGate(args_.beta_grad, t, beta_grad), written_[t] = betas_[t] * beta_grad;
      (pull * betas_[t]).Write(args_.dtype, args_.v_grad, At(t), count_);
      pending = {&k, decays_[t], read_grads_[t] = pull * (-betas_[t] * decays_[t])};
      if (Restarts(t)) gradient.Clear(dim), pending.step = {};
    }
    if (tokens_ > 0) pending.Apply(gradient, dim);
  }

  // g's gradient starts each chunk from its definition, so that rounding errors do not pile up.
  void GoForward(StateBand& state, const StateBand& gradient) {
    Floats by_out[kMaxDeltaKeyDim] = {}, by_read[kMaxDeltaKeyDim] = {}, overlap = {};
    for (int d = 0; d < dim_; ++d) overlap += state.rows[d].Times(gradient.rows[d]);
    float g_grad = Sum(overlap);
    Update pending;
    for (int t = 0; t <= tokens_; ++t) {
      const Columns out_grad = t ? out_grads_[t - 1] : Columns{};
      const Columns read_grad = t < tokens_ ? read_grads_[t] : Columns{};
      pending.Apply(state, dim_, [&](int d, const Columns& row) JK_LAMBDA {
        by_out[d] = row.Times(out_grad), by_read[d] = row.Times(read_grad);
      });
      if (t > 0) g_grad -= AddAndDot(by_out, q_[t - 1], q_grads_[t - 1]) - written_[t - 1];
      if (t == tokens_) break;
      // With no decay left, the state before the token has no effect.
      if (decays_[t] == 0) g_grad = 0;
      AddToGate(args_.g_grad, t, g_grad);
      if (Restarts(t)) {
        state.Clear(dim_);
      } else {
        g_grad -= AddAndDot(by_read, k_[t], k_grads_[t]);
      }
      pending = {&k_[t], decays_[t], errors_[t] * betas_[t]};
    }
  }

  float AddAndDot(Floats* parts, const Head& x, Head& gradient) const {
    Head own = {};
    AddRows(parts, dim_, 1, own);
    for (int d = 0; d < dim_; d += kLanes)
      Store(gradient.x + d, Load(gradient.x + d) + Load(own.x + d));
    return x.Dot(own, dim_);
  }

  // Through the norm.
  void Finish(int t, const Head& x, const Head& gradient, float r, void* to) const {
    const float along = args_.normalizes ? x.Dot(gradient, dim_) : 0;
    VisitFloat(args_.dtype, [&](auto type) {
      auto* own = static_cast<decltype(type)*>(to) + args_.KeyAt(Token(t), key_head_);
      ForVectors(dim_, [&](int64_t d, auto n) JK_LAMBDA {
        Store(own + d, (Load(gradient.x + d) - along * Load(x.x + d)) * r, n);
      });
    });
  }

  const DeltaBackwardArgs& args_;
  const Span span_;
  const int key_head_, dim_;
  StateBand* const kept_;
  int first_ = 0, tokens_ = 0, head_ = 0, column_ = 0, count_ = 0;  // the chunk and the band

  // By token of the chunk. `written_` is k times its gradient through writing the state.
  Head q_[kDeltaChunk], k_[kDeltaChunk], q_grads_[kDeltaChunk], k_grads_[kDeltaChunk];
  Columns errors_[kDeltaChunk], out_grads_[kDeltaChunk], read_grads_[kDeltaChunk];
  float q_norms_[kDeltaChunk], k_norms_[kDeltaChunk], decays_[kDeltaChunk], betas_[kDeltaChunk],
      written_[kDeltaChunk];
};

}  // namespace

void DeltaRuleBackward(const Device& device, const DeltaBackwardArgs& args) {
  static_assert(sizeof(Task) <= kDeltaCpuTaskBytes);
  const int64_t tasks = int64_t{args.sequences.count} * args.key_heads;
  const int64_t each = kDeltaCpuTaskBytes + Task::Bands(args) * sizeof(StateBand);
  const int64_t room = (args.scratch_bytes - int{alignof(Task)}) / each;
  const int64_t workers = Min(Min<int64_t>(ThreadCount(device), tasks), room);
  Require(room > 0, "scratch is too small");
  char* const scratch =
      static_cast<char*>(args.scratch) + -reinterpret_cast<uintptr_t>(args.scratch) % alignof(Task);
  std::atomic<int64_t> next{0};
  ParallelFor(device, workers, kChunkCost, [&](int64_t worker, int64_t) {
    char* own = scratch + worker * each;
    for (int64_t index; (index = next.fetch_add(1, std::memory_order_relaxed)) < tasks;)
      (new (own) Task(args, index, reinterpret_cast<StateBand*>(own + kDeltaCpuTaskBytes)))->Run();
  });
}

}  // namespace jk
