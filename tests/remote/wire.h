// The pipes between the proxy and the runner. Both ends are little-endian and 64-bit.
//
// The runner starts by listing its ops and constants. For each call the proxy sends the op's name,
// and then answers the runner's questions about the call until it hears one of the last three.
#pragma once

#include <cstdint>
#include <cstdio>
#include <string>
#include <string_view>

namespace jk::remote {

enum class Ask {
  kIn,
  kOut,
  kHas,
  kInt,
  kIntAt,
  kFloat,
  kFloatAt,
  kFlag,
  kText,
  kDone,
  kInvalid,
  kFailed
};

// Not a std::exception, so that no handler mistakes it for its own.
struct Closed {};

struct Wire {
  std::FILE *in = nullptr, *out = nullptr;

  void Write(const void* data, size_t bytes) const {
    if (bytes && std::fwrite(data, 1, bytes, out) != bytes) throw Closed{};
  }
  void Read(void* data, size_t bytes) const {
    if (std::fflush(out) || (bytes && std::fread(data, 1, bytes, in) != bytes)) throw Closed{};
  }

  template <typename T>
  void Put(const T& value) const {
    Write(&value, sizeof(T));
  }
  template <typename T>
  T Get() const {
    T value;
    Read(&value, sizeof(T));
    return value;
  }

  void PutText(std::string_view text) const {
    Put(text.size());
    Write(text.data(), text.size());
  }
  std::string GetText() const {
    std::string text(Get<size_t>(), '\0');
    Read(text.data(), text.size());
    return text;
  }
};

}  // namespace jk::remote
