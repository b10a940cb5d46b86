#include "core/backend.h"
#include "gpu/intrinsics.h"

#if CUDART_VERSION >= 12050
#include <cudaTypedefs.h>
#endif

namespace hotops::gpu {
namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  const char* advice = "";
  if (status == cudaErrorInsufficientDriver || status == cudaErrorNoDevice) {
    advice = "; install a driver that fits this CUDA";
  } else if (status == cudaErrorNoKernelImageForDevice ||
             status == cudaErrorInvalidDeviceFunction) {
    advice = "; reinstall hotops with this card's architecture in HOTOPS_CUDA_ARCHS";
  }
  throw DeviceError(text("hotops cannot use the GPU: ", cudaGetErrorString(status), advice));
}

__global__ void probe() {}

GpuCode code_of_current_device() {
#ifdef __ILUVATAR__
  return {};
#else
  cudaFuncAttributes code{};
  check(cudaFuncGetAttributes(&code, probe));
  return {code.ptxVersion, code.binaryVersion};
#endif
}

#if CUDART_VERSION >= 12050
template <class Function>
Function driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
  return reinterpret_cast<Function>(function);
}

bool is_in_another_context(cudaGraphNode_t node) {
  static const auto get_kernel =
      driver_function<PFN_cuGraphKernelNodeGetParams_v12000>("cuGraphKernelNodeGetParams");
  static const auto get_current = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  CUDA_KERNEL_NODE_PARAMS kernel{};
  CUcontext current = nullptr;
  get_kernel(node, &kernel);
  get_current(&current);
  return kernel.ctx != nullptr && kernel.ctx != current;
}
#endif

class CudaBackend final : public GpuBackend {
 public:
  CudaBackend() { install_gpu_backend(this); }

  Hardware describe(Device device) override {
    const auto attribute = [&](cudaDeviceAttr which) {
      int value = 0;
      check(cudaDeviceGetAttribute(&value, which, device.gpu));
      return value;
    };
    cudaDeviceProp card{};
    check(cudaGetDeviceProperties(&card, device.gpu));
    Hardware hardware{card.name};
    const Device previous = make_current(device);
    const GpuCode code = code_of_current_device();
    make_current(previous);
    hardware.tier = code.tier();
    hardware.dependent_launch = code.has_dependent_launch();
    hardware.sms = card.multiProcessorCount;
    hardware.lanes = card.warpSize;
    hardware.threads_per_block = card.maxThreadsPerBlock;
    hardware.threads_per_sm = card.maxThreadsPerMultiProcessor;
    hardware.registers_per_sm = card.regsPerMultiprocessor;
    hardware.shared_bytes_per_block =
        static_cast<int>(greater(card.sharedMemPerBlockOptin, card.sharedMemPerBlock));
    hardware.shared_bytes_per_sm = static_cast<int>(card.sharedMemPerMultiprocessor);
    hardware.l2_bytes = card.l2CacheSize;
    hardware.memory_bytes = static_cast<int64_t>(card.totalGlobalMem);
    const int64_t transfers_khz = 2 * int64_t{attribute(cudaDevAttrMemoryClockRate)};
    hardware.bandwidth_gbps = static_cast<int>(transfers_khz * card.memoryBusWidth / 8 / 1000000);
    return hardware;
  }

  Device make_current(Device device) override {
    int previous = 0;
    check(cudaGetDevice(&previous));
    if (previous != device.gpu) check(cudaSetDevice(device.gpu));
    return Device::cuda(previous);
  }

  bool copy_to_host(void* host, const void* device, size_t bytes, void* handle) override {
    auto* stream = static_cast<cudaStream_t>(handle);
    cudaStreamCaptureStatus capture{};
    check(cudaStreamIsCapturing(stream, &capture));
    if (capture != cudaStreamCaptureStatusNone) return false;
    check(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, stream));
    check(cudaStreamSynchronize(stream));
    return true;
  }

  std::optional<GraphEnd> graph_end([[maybe_unused]] void* handle) override {
#if CUDART_VERSION >= 12000
    cudaStreamCaptureStatus status{};
    unsigned long long capture = 0;
    const cudaGraphNode_t* nodes = nullptr;
    size_t count = 0;
#if CUDART_VERSION >= 13000
    const cudaGraphEdgeData* edges = nullptr;
    check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(handle), &status, &capture, nullptr,
                                   &nodes, &edges, &count));
#else
    check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(handle), &status, &capture, nullptr,
                                   &nodes, &count));
#endif
    if (status == cudaStreamCaptureStatusActive && count <= 1)
      return GraphEnd{capture, count == 1 ? nodes[0] : nullptr};
#endif
    return {};
  }

  void set_last_parameter([[maybe_unused]] const void* handle, [[maybe_unused]] int count,
                          [[maybe_unused]] void* value) override {
#if CUDART_VERSION >= 12050
    auto* node = static_cast<cudaGraphNode_t>(const_cast<void*>(handle));
    // The runtime would move a green context's kernel to the current one.
    if (is_in_another_context(node)) return;
    cudaKernelNodeParams kernel{};
    check(cudaGraphKernelNodeGetParams(node, &kernel));
    std::vector<void*> parameters(kernel.kernelParams, kernel.kernelParams + count);
    parameters.back() = value;
    kernel.kernelParams = parameters.data();
    check(cudaGraphKernelNodeSetParams(node, &kernel));
#endif
  }
};

CudaBackend backend;

}  // namespace
}  // namespace hotops::gpu
