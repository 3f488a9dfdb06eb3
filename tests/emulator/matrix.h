// The matrix instructions, by the register layouts that their vendors document.
#pragma once

#include "common/dtypes.h"
#include "emulator/fibers.h"

namespace jk::gpu::emulator {

// One lane's registers for d += a b. The operands hold two 16-bit values each, the first low.
struct MatrixOperands {
  float* d;
  const uint32_t *a, *b;
};

template <typename T>
void RunMmaM16N8K16(void* const* operands, int lanes);
template <typename T>
void RunMfma16x16x16(void* const* operands, int lanes);

// NVIDIA's mma.sync.aligned.m16n8k16.row.col.f32, on 32 lanes.
template <typename T>
void MmaM16N8K16(float* d4, const uint32_t* a4, const uint32_t* b2, Site site = {}) {
  MatrixOperands operands{d4, a4, b2};
  MeetWarp(RunMmaM16N8K16<T>, &operands, site);
}

// AMD's v_mfma_f32_16x16x16, on 64 lanes.
template <typename T>
void Mfma16x16x16(float* d4, const uint32_t* a2, const uint32_t* b2, Site site = {}) {
  MatrixOperands operands{d4, a2, b2};
  MeetWarp(RunMfma16x16x16<T>, &operands, site);
}

}  // namespace jk::gpu::emulator
