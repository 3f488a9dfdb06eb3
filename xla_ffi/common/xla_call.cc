// Adapts XLA's FFI to Call. No other file includes an XLA header, which is slow to compile.
#include "common/call.h"
#include "xla/ffi/api/ffi.h"

namespace jk {
namespace {

namespace ffi = xla::ffi;

DType ToDType(ffi::DataType type) {
  switch (type) {
    case ffi::DataType::F32:
      return DType::kFloat32;
    case ffi::DataType::BF16:
      return DType::kBFloat16;
    case ffi::DataType::F16:
      return DType::kFloat16;
    case ffi::DataType::F8E4M3FN:
      return DType::kFp8;
    case ffi::DataType::F8E4M3FNUZ:
      return DType::kFp8Fnuz;
    case ffi::DataType::C64:
      return DType::kComplex64;
    case ffi::DataType::PRED:
      return DType::kBool;
    case ffi::DataType::S8:
      return DType::kInt8;
    case ffi::DataType::U8:
      return DType::kUint8;
    case ffi::DataType::U16:
      return DType::kUint16;
    case ffi::DataType::S32:
      return DType::kInt32;
    case ffi::DataType::U32:
      return DType::kUint32;
    default:
      return DType::kOther;
  }
}

Buffer ToBuffer(std::string_view name, const ffi::AnyBuffer& buffer) {
  const auto dims = buffer.dimensions();
  return {name, buffer.untyped_data(), ToDType(buffer.element_type()), dims.begin(),
          static_cast<int>(dims.size())};
}

// The place of a name in a list separated by spaces, or -1.
int Find(std::string_view names, std::string_view name) {
  for (int index = 0; !names.empty(); ++index) {
    const size_t end = std::min(names.find(' '), names.size());
    if (names.substr(0, end) == name) return index;
    names.remove_prefix(std::min(end + 1, names.size()));
  }
  return -1;
}

template <typename T>
T Unwrap(ffi::ErrorOr<T> value, std::string_view name) {
  if (!value.has_value()) {
    throw std::invalid_argument(std::string(name) + " is missing or of the wrong kind");
  }
  return *value;
}

class XlaCall final : public Call {
 public:
  XlaCall(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary options)
      : operands_(operands),
        results_(results),
        options_(options),
        operand_names_(Text("operands")),
        result_names_(Text("results")) {}

  Buffer OptionalIn(std::string_view name) const override {
    const int index = Find(operand_names_, name);
    if (index < 0) return {name};
    return ToBuffer(name, Unwrap(operands_.get<ffi::AnyBuffer>(index), name));
  }
  Buffer OptionalOut(std::string_view name) const override {
    const int index = Find(result_names_, name);
    if (index < 0) return {name};
    return ToBuffer(name, *Unwrap(results_.get<ffi::AnyBuffer>(index), name));
  }

  bool Has(std::string_view name) const override { return options_.contains(name); }
  int64_t Int(std::string_view name) const override { return Get<int64_t>(name); }
  int64_t IntAt(std::string_view name, size_t index) const override {
    return At<int64_t>(name, index);
  }
  float Float(std::string_view name) const override { return Get<float>(name); }
  float FloatAt(std::string_view name, size_t index) const override {
    return At<float>(name, index);
  }
  bool Flag(std::string_view name) const override { return Get<bool>(name); }
  std::string_view Text(std::string_view name) const override {
    return Get<std::string_view>(name);
  }

 private:
  template <typename T>
  T Get(std::string_view name) const {
    return Unwrap(options_.get<T>(name), name);
  }

  template <typename T>
  T At(std::string_view name, size_t index) const {
    const auto values = Get<ffi::Span<const T>>(name);
    Require(index < values.size(), "an option has too few values");
    return values[index];
  }

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  ffi::Dictionary options_;
  std::string_view operand_names_, result_names_;
};

ffi::Error Dispatch(Device device, ffi::RemainingArgs operands, ffi::RemainingRets results,
                    ffi::Dictionary options) {
  std::string_view op;
  try {
    XlaCall call(operands, results, options);
    call.device = device;
    op = call.Text("op");
    const auto handler = Handlers().find(op);
    Require(handler != Handlers().end(), "no such op");
    handler->second(call);
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument("jaxkernels " + std::string(op) + ": " + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal("jaxkernels " + std::string(op) + ": " + error.what());
  }
}

class XlaThreadPool final : public ThreadPool {
 public:
  explicit XlaThreadPool(ffi::ThreadPool& pool) : pool_(pool) {}
  int size() const override { return static_cast<int>(pool_.num_threads()); }
  void Schedule(std::function<void()> task) const override { pool_.Schedule(std::move(task)); }

 private:
  ffi::ThreadPool& pool_;
};

ffi::Error OnThreads(ffi::ThreadPool threads, ffi::RemainingArgs operands,
                     ffi::RemainingRets results, ffi::Dictionary options) {
  const XlaThreadPool pool(threads);
  return Dispatch({&pool, nullptr}, operands, results, options);
}

ffi::Error OnStream(void* stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                    ffi::Dictionary options) {
  return Dispatch({nullptr, stream}, operands, results, options);
}

XLA_FFI_DEFINE_HANDLER(
    kOnThreads, OnThreads,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());

// Kernels only launch on the stream, so XLA may record them in a CUDA graph.
XLA_FFI_DEFINE_HANDLER(
    kOnStream, OnStream,
    ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>().RemainingArgs().RemainingRets().Attrs(),
    {ffi::Traits::kCmdBufferCompatible});

}  // namespace

void* XlaEntryPoint() { return reinterpret_cast<void*>(UsesStreams() ? kOnStream : kOnThreads); }

std::pair<int, int> XlaFfiVersion() { return {XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR}; }

}  // namespace jk
