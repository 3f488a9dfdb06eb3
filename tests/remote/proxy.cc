// A back end with no kernels: it forwards each call to the runner.
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <sstream>
#include <vector>

#include "common/call.h"
#include "remote/wire.h"

namespace jk {

bool UsesStreams() { return false; }

namespace remote {
namespace {

class Runner {
 public:
  // Takes over the runner's constants, and gives its ops.
  std::vector<std::string> Start() {
    int to[2], from[2];
    log_ = std::tmpfile();
    Require(log_ && !pipe2(to, O_CLOEXEC) && !pipe2(from, O_CLOEXEC), "cannot open files");
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, to[0], STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, from[1], STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, fileno(log_), STDERR_FILENO);
    const char* argv[] = {"sh", "-c", "exec $JAXKERNELS_RUNNER", nullptr};
    const int error =
        posix_spawnp(&process_, "sh", &actions, nullptr, const_cast<char**>(argv), environ);
    posix_spawn_file_actions_destroy(&actions);
    Require(!error, "cannot start a shell");
    close(to[0]), close(from[1]);
    wire = {fdopen(from[0], "r"), fdopen(to[1], "w")};
    std::vector<std::string> ops(wire.Get<size_t>());
    for (std::string& op : ops) op = wire.GetText();
    for (size_t left = wire.Get<size_t>(); left > 0; --left) {
      const std::string name = wire.GetText();
      Constants()[name] = wire.Get<int64_t>();
    }
    return ops;
  }

  // Gives the start of what it wrote to standard error.
  std::string Stop() {
    std::fclose(wire.in), std::fclose(wire.out);
    wire = {};
    waitpid(process_, nullptr, 0);
    std::string text(4000, '\0');
    std::rewind(log_);
    text.resize(std::fread(text.data(), 1, text.size(), log_));
    std::fclose(log_);
    return text;
  }

  Wire wire;
  std::mutex mutex;

 private:
  pid_t process_ = 0;
  std::FILE* log_ = nullptr;
} runner;

class Forwarder {
 public:
  explicit Forwarder(const Call& call) : call_(call) {}

  void Run() {
    wire_.PutText(call_.Text("op"));
    while (true) {
      const Ask ask = wire_.Get<Ask>();
      const std::string text = wire_.GetText();
      if (ask == Ask::kDone) return Collect();
      if (ask == Ask::kInvalid) throw std::invalid_argument(text);
      if (ask == Ask::kFailed) throw std::runtime_error(text);
      try {
        Answer(ask, text);
      } catch (const std::invalid_argument& error) {
        wire_.PutText(error.what());
      }
    }
  }

 private:
  // The memory of one buffer, or of several that XLA has aliased.
  struct Block {
    void* data;
    size_t bytes;
    bool is_result;
  };

  // An answer starts with an error message, which is empty here.
  template <typename T>
  void Reply(const T& value) const {
    wire_.PutText("");
    wire_.Put(value);
  }

  void Answer(Ask ask, const std::string& name) {
    if (ask == Ask::kIn) return Send(call_.OptionalIn(name), false);
    if (ask == Ask::kOut) return Send(call_.OptionalOut(name), true);
    if (ask == Ask::kHas) return Reply(call_.Has(name));
    if (ask == Ask::kInt) return Reply(call_.Int(name));
    if (ask == Ask::kIntAt) return Reply(call_.IntAt(name, wire_.Get<size_t>()));
    if (ask == Ask::kFloat) return Reply(call_.Float(name));
    if (ask == Ask::kFloatAt) return Reply(call_.FloatAt(name, wire_.Get<size_t>()));
    if (ask == Ask::kFlag) return Reply(call_.Flag(name));
    const std::string_view text = call_.Text(name);
    wire_.PutText("");
    wire_.PutText(text);
  }

  bool IsOperand(const void* data) const {
    std::istringstream names{std::string(call_.Text("operands"))};
    for (std::string name; names >> name;) {
      if (call_.OptionalIn(name).data == data) return true;
    }
    return false;
  }

  void Send(const Buffer& buffer, bool is_result) {
    const bool has_values = !is_result || IsOperand(buffer.data);
    Reply(buffer.rank);
    if (!buffer) return;
    wire_.Put(buffer.dtype);
    wire_.Write(buffer.dims, buffer.rank * sizeof(int64_t));

    const size_t bytes = buffer.size() * SizeOf(buffer.dtype);
    const auto same = [&](const Block& b) { return b.data == buffer.data && b.bytes == bytes; };
    const size_t index = std::find_if(blocks_.begin(), blocks_.end(), same) - blocks_.begin();
    wire_.Put(index);
    if (index == blocks_.size()) {
      blocks_.push_back({buffer.data, bytes, false});
      wire_.Put(has_values);
      if (has_values) wire_.Write(buffer.data, bytes);
    }
    blocks_[index].is_result |= is_result;
  }

  void Collect() const {
    bool intact = true;
    for (const Block& block : blocks_) {
      std::vector<char> copy(block.is_result ? 0 : block.bytes);
      wire_.Read(block.is_result ? block.data : copy.data(), block.bytes);
      intact &= std::equal(copy.begin(), copy.end(), static_cast<const char*>(block.data));
    }
    if (!intact) throw std::runtime_error("the kernel wrote to an operand");
  }

  const Call& call_;
  const Wire& wire_ = runner.wire;
  std::vector<Block> blocks_;
};

void Forward(const Call& call) {
  const std::lock_guard lock(runner.mutex);
  try {
    if (!runner.wire.in) runner.Start();
    Forwarder(call).Run();
  } catch (Closed) {
    throw std::runtime_error("the runner died:\n" + runner.Stop());
  }
}

const bool registered = [] {
  try {
    for (const std::string& op : runner.Start()) Handlers().emplace(op, Forward);
  } catch (Closed) {
    std::fputs(runner.Stop().c_str(), stderr);
  }
  return true;
}();

}  // namespace
}  // namespace remote
}  // namespace jk
