#include "common/call.h"
#include "ops/swiglu/swiglu.h"

namespace jk {
namespace {

// Where the gate and the other half start, given x and up or their gradients.
std::pair<void*, void*> Halves(const Call& call, const Buffer& x, const Buffer& up) {
  if (up) return {x.data, up.ExpectLike(x).data};
  void* second = x.size() > 0 ? x.as<char>() + call.Int("width") * SizeOf(x.dtype) : x.data;
  return call.Text("gate") == "first" ? std::pair{x.data, second} : std::pair{second, x.data};
}

SwigluArgs ReadOperands(const Call& call) {
  const Buffer x = call.In("x"), up = call.OptionalIn("up");
  SwigluArgs args{x.dtype, 1, x.size(), x.size()};
  if (!up) {
    args.width = call.Int("width");
    Require(args.width > 0 && args.width <= x.dim(-1) / 2 && x.dim(-1) % (2 * args.width) == 0,
            "x is not whole packings of two halves");
    args.stride = 2 * args.width, args.rows = x.size() / args.stride;
  }
  std::tie(args.gate, args.up) = Halves(call, x, up);
  return args;
}

void Forward(const Call& call) {
  SwigluArgs args = ReadOperands(call);
  args.y = call.Out("y").Expect(args.dtype, args.rows * args.width).data;
  Swiglu(call.device, ReadActivation(call), args);
}

void Backward(const Call& call) {
  SwigluArgs args = ReadOperands(call);
  args.y_grad = call.In("y_grad").Expect(args.dtype, args.rows * args.width).data;
  std::tie(args.gate_grad, args.up_grad) =
      Halves(call, call.Out("x_grad").ExpectLike(call.In("x")),
             call.OptionalIn("up") ? call.Out("up_grad") : Buffer{});
  Swiglu(call.device, ReadActivation(call), args);
}

}  // namespace

JK_HANDLER(swiglu) { Forward(call); }
JK_HANDLER(geglu) { Forward(call); }
JK_HANDLER(swiglu_backward) { Backward(call); }
JK_HANDLER(geglu_backward) { Backward(call); }

}  // namespace jk
