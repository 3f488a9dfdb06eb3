// Writes to and reads from DeepSeek-V4's FP8 pages.
#pragma once

#include "common/device.h"
#include "common/dsv4_pages.h"
#include "common/rotation.h"

namespace jk {

struct Dsv4Rows {
  Dsv4Pages cache;
  const int32_t* slots;
  int64_t tokens;
  DType dtype;
  void* rows;  // [tokens, 512]
};

struct Dsv4StoreArgs : Dsv4Rows {
  AnyFloats weight;
  Rotation rotation;
  float eps;
};

void Dsv4NormRopeStore(const Device& device, const Dsv4StoreArgs& args);
void Dsv4ReadCache(const Device& device, const Dsv4Rows& args);

}  // namespace jk
