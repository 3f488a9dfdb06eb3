// Where a kernel runs. The CPU back ends use the pool (cpu/threads.h), GPUs the stream.
#pragma once

#include <functional>

namespace jk {

class ThreadPool {
 public:
  virtual int size() const = 0;
  virtual void Schedule(std::function<void()> task) const = 0;

 protected:
  ~ThreadPool() = default;
};

struct Device {
  const ThreadPool* pool = nullptr;
  void* stream = nullptr;
  // Whether a kernel of this same call came before, and may still run as the next one starts. It
  // writes none of the operands that the op lists as `read_early`.
  bool follows_kernel = false;
};

// Whether this back end's kernels take a stream. Each back end defines it.
bool UsesStreams();

}  // namespace jk
