// The handlers and one instruction set's kernels, as a program that serves the proxy.
#include <cstring>
#include <deque>
#include <memory>
#include <thread>
#include <vector>

#include "common/call.h"
#include "remote/wire.h"

namespace jk::remote {
namespace {

const Wire wire{stdin, stdout};

// As XLA's threads do. New threads inherit it.
void FlushSubnormals() {
#if defined(__x86_64__)
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#elif defined(__aarch64__)
  asm volatile("msr fpcr, %0" : : "r"(uint64_t{1} << 24));
#endif
}

// As on XLA's pool, a task may outlive the call that scheduled it.
struct Threads final : ThreadPool {
  int size() const override { return 3; }
  void Schedule(std::function<void()> task) const override { std::thread(task).detach(); }
} threads;

class RemoteCall final : public Call {
 public:
  Buffer OptionalIn(std::string_view name) const override { return Fetch(Ask::kIn, name); }
  Buffer OptionalOut(std::string_view name) const override { return Fetch(Ask::kOut, name); }
  bool Has(std::string_view name) const override { return Query(Ask::kHas, name).Get<bool>(); }
  int64_t Int(std::string_view name) const override {
    return Query(Ask::kInt, name).Get<int64_t>();
  }
  int64_t IntAt(std::string_view name, size_t index) const override {
    return Query(Ask::kIntAt, name, index).Get<int64_t>();
  }
  float Float(std::string_view name) const override {
    return Query(Ask::kFloat, name).Get<float>();
  }
  float FloatAt(std::string_view name, size_t index) const override {
    return Query(Ask::kFloatAt, name, index).Get<float>();
  }
  bool Flag(std::string_view name) const override { return Query(Ask::kFlag, name).Get<bool>(); }
  std::string_view Text(std::string_view name) const override {
    return texts_.emplace_back(Query(Ask::kText, name).GetText());
  }

  void Finish() const {
    wire.Put(Ask::kDone);
    wire.PutText("");
    for (const Block& block : blocks_) wire.Write(block.data.get(), block.bytes);
  }

 private:
  struct Block {
    std::unique_ptr<char[]> data;
    size_t bytes;
  };

  static const Wire& Query(Ask ask, std::string_view name, size_t index = 0) {
    wire.Put(ask);
    wire.PutText(name);
    if (ask == Ask::kIntAt || ask == Ask::kFloatAt) wire.Put(index);
    const std::string error = wire.GetText();
    Require(error.empty(), error.c_str());
    return wire;
  }

  Buffer Fetch(Ask ask, std::string_view name) const {
    Buffer buffer{name};
    buffer.rank = Query(ask, name).Get<int>();
    if (!buffer) return buffer;
    buffer.dtype = wire.Get<DType>();
    std::vector<int64_t>& dims = dims_.emplace_back(buffer.rank);
    wire.Read(dims.data(), dims.size() * sizeof(int64_t));
    buffer.dims = dims.data();

    const size_t index = wire.Get<size_t>();
    if (index == blocks_.size()) {
      const size_t bytes = buffer.size() * SizeOf(buffer.dtype);
      blocks_.push_back({std::unique_ptr<char[]>(new char[bytes]), bytes});
      // Results and scratch start as NaN, or -1, which shows if a kernel relies on them.
      std::memset(blocks_[index].data.get(), 0xff, bytes);
      if (wire.Get<bool>()) wire.Read(blocks_[index].data.get(), bytes);
    }
    buffer.data = blocks_[index].data.get();
    return buffer;
  }

  mutable std::vector<Block> blocks_;
  mutable std::deque<std::vector<int64_t>> dims_;
  mutable std::deque<std::string> texts_;
};

void Serve(const std::string& op) {
  try {
    RemoteCall call;
    call.device.pool = &threads;
    Handlers().at(op)(call);
    call.Finish();
  } catch (const std::exception& error) {
    wire.Put(dynamic_cast<const std::invalid_argument*>(&error) ? Ask::kInvalid : Ask::kFailed);
    wire.PutText(error.what());
  }
}

}  // namespace
}  // namespace jk::remote

int main() {
  using namespace jk::remote;
  FlushSubnormals();
  try {
    wire.Put(jk::Handlers().size());
    for (const auto& entry : jk::Handlers()) wire.PutText(entry.first);
    wire.Put(jk::Constants().size());
    for (const auto& [name, value] : jk::Constants()) wire.PutText(name), wire.Put(value);
    while (true) Serve(wire.GetText());
  } catch (Closed) {
    return 0;
  }
}
