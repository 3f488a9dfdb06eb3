// Prefill for heads too large for one warp. S is as in gpu_decode.h.
#pragma once

#include "ops/paged_attention/gpu_split.h"

namespace jk::gpu {

template <typename S>
JK_DEVICE void PrefillWideBlock(const TiledArgs& args, const Splits& splits, char* shared) {
  const unsigned count = splits.Blocks(args);
  if (blockIdx.x >= count) return;
  const PrefillBlock block = splits.Find(args, blockIdx.x, count);
  if (block.rows == 0) return;
  S::Attend(args, block, shared);
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x * 4; i < block.rows * kWideValueDim; i += S::kThreads * 4) {
    const int row = i / kWideValueDim, d = i % kWideValueDim;
    auto sum = S::Read(shared, row, d);
    if (const TiledArgs::Row at = args.Locate(block, row); block.piece < 0) {
      sum.Finish(args, at.token, at.head, d);
    } else {
      sum.Write(splits.PartialAt<kWideValueDim>(args, block.piece, block.kv_head, row), d);
    }
  }
}

template <typename S>
void LaunchWidePrefill(void (*kernel)(TiledArgs, Splits), const Device& device,
                       const TiledArgs& args) {
  if (!args.MayPrefill()) return;
  const Splits splits = PlanSplits(device, args, S::kRows);
  Launch(kernel, {splits.MostBlocks(args), S::kThreads, S::kBytes}, device, args, splits);
  MergeSplits(device, args, splits);
}

// It returns false if the GPU or the case is not one of its own.
bool LatentOnHopper(const Device& device, const TiledArgs& args);

}  // namespace jk::gpu
