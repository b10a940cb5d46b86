// Describes a tensor to the copy engine. The driver's function is looked up at run time, so that
// the library links to no driver.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include "gpu/intrinsics.h"

namespace hotops::gpu {

struct MapAxis {
  int64_t size;    // 1 to 2^32
  int64_t stride;  // in elements; a multiple of 16 bytes, but 1 on the innermost axis
  int box;         // what one copy moves: at most 256, and 128 bytes on a swizzled innermost axis
};

inline PFN_cuTensorMapEncodeTiled_v12000 find_map_encoder() {
  constexpr unsigned kCudaVersion = 12000;
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, kCudaVersion,
                                   cudaEnableDefault);
#else
  cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
  if (function == nullptr) throw DeviceError("hotops needs a driver with cuTensorMapEncodeTiled");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

// For a floating tensor whose `data` is aligned to 16 bytes. Axes go innermost first.
template <int Rank>
CUtensorMap tensor_map(const Call& call, DType dtype, const void* data, const MapAxis (&axes)[Rank],
                       CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_128B) {
  static const auto encode = find_map_encoder();
  cuuint64_t sizes[Rank], strides[Rank];
  cuuint32_t box[Rank], steps[Rank];
  for (int i = 0; i < Rank; ++i) {
    sizes[i] = axes[i].size;
    // An axis of one element may come with any stride.
    strides[i] = axes[i].size == 1 ? kPackBytes : axes[i].stride * size_of(dtype);
    box[i] = axes[i].box;
    steps[i] = 1;
  }
  const auto type =
      dtype == DType::float32 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  CUtensorMap map;
  const CUresult status =
      encode(&map, type, Rank, const_cast<void*>(data), sizes, strides + 1, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw DeviceError(
        text(call.op(), ": the driver refused a tensor map with error ", static_cast<int>(status)));
  }
  return map;
}

}  // namespace hotops::gpu
