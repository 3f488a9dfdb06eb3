#include "common/call.h"

#include "common/copy.h"

namespace jk {
namespace {

[[noreturn]] void Reject(std::string_view name, const char* problem) {
  throw std::invalid_argument(std::string(name) + " " + problem);
}

}  // namespace

int64_t Buffer::size() const { return *this ? leading(0) : 0; }

int64_t Buffer::dim(int axis) const {
  if (axis < 0) axis += rank;
  if (axis < 0 || axis >= rank) Reject(name, "has too few axes");
  return dims[axis];
}

int64_t Buffer::leading(int trailing) const {
  if (rank < trailing) Reject(name, "has too few axes");
  int64_t product = 1;
  for (int axis = 0; axis < rank - trailing; ++axis) product *= dims[axis];
  return product;
}

const Buffer& Buffer::Expect(DType expected, int64_t elements) const {
  if (*this && (dtype != expected || dtype == DType::kOther)) Reject(name, "has the wrong type");
  if (*this && size() != elements) Reject(name, "has the wrong size");
  return *this;
}

AnyFloats Buffer::Floats(int64_t elements) const {
  if (!*this) return {};
  if (!IsFloat(dtype)) Reject(name, "has the wrong type");
  return {Expect(dtype, elements).data, dtype};
}

Buffer Call::In(std::string_view name) const {
  const Buffer buffer = OptionalIn(name);
  if (!buffer) Reject(name, "is missing from the operands");
  return buffer;
}

Buffer Call::Out(std::string_view name) const {
  const Buffer buffer = OptionalOut(name);
  if (!buffer) Reject(name, "is missing from the results");
  return buffer;
}

Buffer Call::InOut(std::string_view name) const {
  const Buffer in = In(name), out = Out(name).ExpectLike(in);
  if (in.size() > 0 && in.data != out.data) {
    CopyBytes(device, out.data, in.data, in.size() * SizeOf(in.dtype));
  }
  return out;
}

std::map<std::string, Handler, std::less<>>& Handlers() {
  static std::map<std::string, Handler, std::less<>> handlers;
  return handlers;
}

std::map<std::string, int64_t>& Constants() {
  static std::map<std::string, int64_t> constants;
  return constants;
}

}  // namespace jk
