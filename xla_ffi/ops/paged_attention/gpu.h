// Paged attention's GPU kernels. Each takes some of a call's rows.
#pragma once

#include "attention/gpu.h"

namespace jk::gpu {

// Sequences with up to `decode_queries`.
void Decode(const Device& device, const TiledArgs& args);
void DecodeByPieces(const Device& device, const TiledArgs& args);
// The other sequences. The Hopper kernel returns false if the GPU or the case is not one of its
// own.
void Prefill(const Device& device, const TiledArgs& args);
bool PrefillOnHopper(const Device& device, const TiledArgs& args);
// Both kinds of sequence, for wide heads. It returns false if they are too wide, or not aligned.
bool AttendWide(const Device& device, const TiledArgs& args);
// Padding, malformed starts and unfinished rows; or, with `every_row`, all of the work.
void FinishRows(const Device& device, const TiledArgs& args, bool every_row);

}  // namespace jk::gpu
