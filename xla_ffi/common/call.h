// One call from XLA, with its buffers and options by name. Every op's ffi.cc reads one.
#pragma once

#include <initializer_list>
#include <map>
#include <string>
#include <string_view>

#include "common/device.h"
#include "common/dtypes.h"

namespace jk {

// A dense row-major array. An absent optional one is false, with null data and size 0.
struct Buffer {
  std::string_view name;
  void* data = nullptr;
  DType dtype = DType::kOther;
  const int64_t* dims = nullptr;
  int rank = -1;

  explicit operator bool() const { return rank >= 0; }
  int64_t size() const;
  // A negative axis counts from the end.
  int64_t dim(int axis) const;
  // The product of all axes but the last `trailing`: the number of tokens or rows.
  int64_t leading(int trailing) const;

  template <typename T>
  T* as() const {
    return static_cast<T*>(data);
  }

  // These throw unless the buffer is absent or as described.
  const Buffer& Expect(DType expected, int64_t elements) const;
  const Buffer& ExpectLike(const Buffer& other) const { return Expect(other.dtype, other.size()); }
  AnyFloats Floats(int64_t elements) const;
};

class Call {
 public:
  virtual Buffer OptionalIn(std::string_view name) const = 0;
  virtual Buffer OptionalOut(std::string_view name) const = 0;
  Buffer In(std::string_view name) const;
  Buffer Out(std::string_view name) const;
  // The result of this name, holding the operand of this name. They are usually one buffer, but
  // XLA separates them when it fuses a slice into the call, as for the inputs of a scan.
  Buffer InOut(std::string_view name) const;

  // An option that is None in Python is absent here.
  virtual bool Has(std::string_view name) const = 0;
  virtual int64_t Int(std::string_view name) const = 0;
  virtual int64_t IntAt(std::string_view name, size_t index) const = 0;
  virtual float Float(std::string_view name) const = 0;
  virtual float FloatAt(std::string_view name, size_t index) const = 0;
  virtual bool Flag(std::string_view name) const = 0;
  virtual std::string_view Text(std::string_view name) const = 0;

  Device device;

 protected:
  ~Call() = default;
};

using Handler = void (*)(const Call&);

// Op name to handler, filled by JK_HANDLER as the module loads.
std::map<std::string, Handler, std::less<>>& Handlers();

// Sizes that kernels fix and Python needs, filled by JK_CONSTANT. Every back end has the same.
std::map<std::string, int64_t>& Constants();

// The one XLA FFI entry point, and the version of the headers that it was built with.
void* XlaEntryPoint();
std::pair<int, int> XlaFfiVersion();

}  // namespace jk

// JK_HANDLER(rms_norm) { ... call.In("x") ... } defines and registers an op's handler.
#define JK_HANDLER(op)                                                                   \
  static void Handle_##op(const ::jk::Call& call);                                       \
  static const bool registered_##op = ::jk::Handlers().emplace(#op, Handle_##op).second; \
  static void Handle_##op(const ::jk::Call& call)

// JK_CONSTANT(softmax_piece, kSoftmaxPiece); gives Python CONSTANTS["softmax_piece"].
#define JK_CONSTANT(name, value) \
  static const bool published_##name = ::jk::Constants().emplace(#name, value).second
