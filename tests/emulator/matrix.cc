#include "emulator/matrix.h"

#include <cmath>
#include <type_traits>

namespace jk::gpu::emulator {
namespace {

template <typename T>
float Element(const uint32_t* registers, int i) {
  return ToFloat(T{static_cast<uint16_t>(registers[i / 2] >> i % 2 * 16)});
}

// MI200 takes a subnormal operand of MFMA for zero.
template <typename T>
float Flushed(float x) {
  return std::abs(x) < (std::is_same_v<T, Float16> ? 0x1p-14f : 0x1p-126f) ? 0 : x;
}

template <int kColumns>
struct Product {
  float a[16][16], b[16][kColumns], d[16][kColumns] = {};

  void Multiply() {
    for (int row = 0; row < 16; ++row) {
      for (int k = 0; k < 16; ++k) {
        for (int column = 0; column < kColumns; ++column)
          d[row][column] += a[row][k] * b[k][column];
      }
    }
  }
};

const MatrixOperands& Of(void* const* operands, int lane) {
  return *static_cast<const MatrixOperands*>(operands[lane]);
}

}  // namespace

template <typename T>
void RunMmaM16N8K16(void* const* operands, int lanes) {
  Require(lanes == 32, "mma.sync needs 32 lanes");
  Product<8> product;
  for (int lane = 0; lane < lanes; ++lane) {
    const int group = lane / 4, pair = lane % 4 * 2;
    for (int i = 0; i < 8; ++i) {
      product.a[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] =
          Element<T>(Of(operands, lane).a, i);
    }
    for (int i = 0; i < 4; ++i) {
      product.b[pair + i % 2 + i / 2 * 8][group] = Element<T>(Of(operands, lane).b, i);
    }
  }
  product.Multiply();
  for (int lane = 0; lane < lanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      Of(operands, lane).d[i] += product.d[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
  }
}

template <typename T>
void RunMfma16x16x16(void* const* operands, int lanes) {
  Require(lanes == 64, "MFMA needs 64 lanes");
  Product<16> product;
  for (int lane = 0; lane < lanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      product.a[lane % 16][lane / 16 * 4 + i] = Flushed<T>(Element<T>(Of(operands, lane).a, i));
      product.b[lane / 16 * 4 + i][lane % 16] = Flushed<T>(Element<T>(Of(operands, lane).b, i));
    }
  }
  product.Multiply();
  for (int lane = 0; lane < lanes; ++lane) {
    for (int i = 0; i < 4; ++i) Of(operands, lane).d[i] += product.d[lane / 16 * 4 + i][lane % 16];
  }
}

template void RunMmaM16N8K16<BFloat16>(void* const*, int);
template void RunMmaM16N8K16<Float16>(void* const*, int);
template void RunMfma16x16x16<BFloat16>(void* const*, int);
template void RunMfma16x16x16<Float16>(void* const*, int);

}  // namespace jk::gpu::emulator
