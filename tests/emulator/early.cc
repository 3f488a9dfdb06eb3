// XLA's buffers share pages, so a step of a fused call works on copies that have their own.
#include "emulator/early.h"

#include <signal.h>
#include <sys/mman.h>

#include <cstring>
#include <list>
#include <mutex>

#include "common/call.h"
#include "emulator/fibers.h"

namespace jk::gpu::emulator {
namespace {

struct Copy {
  void *original, *data;
  size_t bytes;
  bool read_early, is_result = false;
  std::string complaint;

  Copy(const Buffer& buffer, bool read_early)
      : original(buffer.data),
        bytes(buffer.size() * SizeOf(buffer.dtype)),
        read_early(read_early),
        complaint(std::string(buffer.name) + (read_early ? " is written" : " is touched") +
                  " before AwaitEarlierKernels") {
    data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) throw std::bad_alloc();
    std::memcpy(data, original, bytes);
  }
  Copy(const Copy&) = delete;
  ~Copy() {
    if (is_result) std::memcpy(original, data, bytes);
    munmap(data, bytes);
  }
};

// Those of the call that this thread is handling.
thread_local std::list<Copy> copies;

class CopyingCall final : public Call {
 public:
  CopyingCall(const Call& inner, const std::string& read_early)
      : inner_(inner), read_early_(" " + read_early + " ") {
    device = inner.device;
  }
  ~CopyingCall() { copies.clear(); }

  Buffer OptionalIn(std::string_view name) const override {
    const bool early = read_early_.find(" " + std::string(name) + " ") != std::string::npos;
    return Copied(inner_.OptionalIn(name), early, false);
  }
  Buffer OptionalOut(std::string_view name) const override {
    return Copied(inner_.OptionalOut(name), false, true);
  }

  bool Has(std::string_view name) const override { return inner_.Has(name); }
  int64_t Int(std::string_view name) const override { return inner_.Int(name); }
  int64_t IntAt(std::string_view name, size_t i) const override { return inner_.IntAt(name, i); }
  float Float(std::string_view name) const override { return inner_.Float(name); }
  float FloatAt(std::string_view name, size_t i) const override { return inner_.FloatAt(name, i); }
  bool Flag(std::string_view name) const override { return inner_.Flag(name); }
  std::string_view Text(std::string_view name) const override { return inner_.Text(name); }

 private:
  static Buffer Copied(Buffer buffer, bool read_early, bool is_result) {
    if (buffer.size() * SizeOf(buffer.dtype) == 0) return buffer;
    Copy* found = nullptr;
    for (Copy& copy : copies) {
      if (copy.original == buffer.data && copy.read_early == read_early) found = &copy;
    }
    if (!found) found = &copies.emplace_back(buffer, read_early);
    found->is_result |= is_result;
    buffer.data = found->data;
    return buffer;
  }

  const Call& inner_;
  const std::string read_early_;
};

struct GuardedOp {
  Handler handler;
  std::string read_early;
};
std::map<std::string, GuardedOp, std::less<>> guarded;

void HandleGuarded(const Call& call) {
  const GuardedOp& op = guarded.find(call.Text("op"))->second;
  call.device.follows_kernel ? op.handler(CopyingCall(call, op.read_early)) : op.handler(call);
}

struct sigaction usual_action;

void OnBadAccess(int, siginfo_t* info, void*) {
  for (const Copy& copy : copies) {
    const int64_t offset = static_cast<char*>(info->si_addr) - static_cast<char*>(copy.data);
    if (InRange(offset, copy.bytes)) Fault(copy.complaint.c_str(), {nullptr, 0});
  }
  sigaction(SIGSEGV, &usual_action, nullptr);  // The access is made again, and crashes.
}

struct Protection {
  Protection() {
    struct sigaction action = {};
    action.sa_sigaction = OnBadAccess;
    action.sa_flags = SA_SIGINFO | SA_NODEFER;  // since Fault jumps out of the handler
    sigaction(SIGSEGV, &action, &usual_action);
    for (Copy& copy : copies) {
      mprotect(copy.data, copy.bytes, copy.read_early ? PROT_READ : PROT_NONE);
    }
  }
  ~Protection() {
    for (Copy& copy : copies) mprotect(copy.data, copy.bytes, PROT_READ | PROT_WRITE);
    sigaction(SIGSEGV, &usual_action, nullptr);
  }
};

}  // namespace

void WithBuffersProtected(const std::function<void()>& run) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const Protection protection;
  run();
}

// Python calls this once for each op, with its `read_early` separated by spaces.
extern "C" __attribute__((visibility("default"))) void jk_guard(const char* op,
                                                                const char* read_early) {
  guarded[op] = {Handlers().at(op), read_early};
  Handlers().at(op) = HandleGuarded;
}

}  // namespace jk::gpu::emulator
