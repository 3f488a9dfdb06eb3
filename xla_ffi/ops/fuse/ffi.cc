// Several calls in one, as jaxkernels/_core/fused_call.py gathers them.
//
// Buffers are named by number. Step i has the options of a call of its own, prefixed with "i.", and
// "i.buffers", which gives the number, rank and shape of each of its operands and then its results.
#include <algorithm>
#include <vector>

#include "common/call.h"

namespace jk {
namespace {

struct SharedBuffer {
  Buffer buffer;
  bool writable;
};

class Step final : public Call {
 public:
  Step(const Call& outer, int64_t index, const std::vector<SharedBuffer>& shared)
      : outer_(outer), prefix_(std::to_string(index) + ".") {
    device = outer.device;
    device.follows_kernel = index > 0;
    size_t cursor = 0;
    operands_ = ReadViews(Text("operands"), shared, false, cursor);
    results_ = ReadViews(Text("results"), shared, true, cursor);
  }

  Buffer OptionalIn(std::string_view name) const override { return Find(operands_, name); }
  Buffer OptionalOut(std::string_view name) const override { return Find(results_, name); }

  bool Has(std::string_view name) const override { return outer_.Has(Own(name)); }
  int64_t Int(std::string_view name) const override { return outer_.Int(Own(name)); }
  int64_t IntAt(std::string_view name, size_t index) const override {
    return outer_.IntAt(Own(name), index);
  }
  float Float(std::string_view name) const override { return outer_.Float(Own(name)); }
  float FloatAt(std::string_view name, size_t index) const override {
    return outer_.FloatAt(Own(name), index);
  }
  bool Flag(std::string_view name) const override { return outer_.Flag(Own(name)); }
  std::string_view Text(std::string_view name) const override { return outer_.Text(Own(name)); }

 private:
  struct View {
    Buffer buffer;
    std::vector<int64_t> dims;
  };
  using Views = std::map<std::string_view, View>;

  std::string Own(std::string_view name) const { return prefix_ + std::string(name); }

  Views ReadViews(std::string_view names, const std::vector<SharedBuffer>& shared, bool writes,
                  size_t& cursor) const {
    Views views;
    while (!names.empty()) {
      const std::string_view name = names.substr(0, names.find(' '));
      names.remove_prefix(std::min(name.size() + 1, names.size()));
      const uint64_t number = IntAt("buffers", cursor++);
      Require(number < shared.size() && (shared[number].writable || !writes),
              "a step names a buffer that it cannot use");
      View view{shared[number].buffer};
      int64_t size = 1;
      for (int64_t rank = IntAt("buffers", cursor++); rank > 0; --rank) {
        const int64_t dim = view.dims.emplace_back(IntAt("buffers", cursor++));
        Require(dim >= 0 && !__builtin_mul_overflow(size, dim, &size), "a step has a bad shape");
      }
      Require(size == view.buffer.size(), "a step's shape does not fit its buffer");
      views[name] = std::move(view);
    }
    return views;
  }

  static Buffer Find(const Views& views, std::string_view name) {
    const auto found = views.find(name);
    if (found == views.end()) return {name};
    const auto& [buffer, dims] = found->second;
    return {name, buffer.data, buffer.dtype, dims.data(), static_cast<int>(dims.size())};
  }

  const Call& outer_;
  const std::string prefix_;
  Views operands_, results_;
};

}  // namespace

JK_HANDLER(fuse) {
  std::vector<SharedBuffer> shared;
  while (true) {
    const std::string name = std::to_string(shared.size());
    const Buffer in = call.OptionalIn(name), out = call.OptionalOut(name);
    if (!in && !out) break;
    shared.push_back({in && out ? call.InOut(name) : in ? in : out, bool(out)});
  }
  for (int64_t index = 0; index < call.Int("steps"); ++index) {
    const Step step(call, index, shared);
    const auto handler = Handlers().find(step.Text("op"));
    Require(handler != Handlers().end(), "a step names no op");
    handler->second(step);
  }
}

}  // namespace jk
