#include "core/backend.h"

#include <dlfcn.h>

#include <atomic>

#include "core/text.h"
#include "hotops/error.h"

namespace hotops {
namespace {

std::atomic<GpuBackend*> installed{nullptr};

// Returns why the library did not load, or nothing.
std::string load_gpu_library() {
  Dl_info self{};
  dladdr(&installed, &self);
  const std::string core = self.dli_fname;
  const std::string path = core.substr(0, core.rfind('/') + 1) + "libhotops_cuda.so";
  return dlopen(path.c_str(), RTLD_NOW) != nullptr ? "" : dlerror();
}

}  // namespace

void install_gpu_backend(GpuBackend* backend) { installed = backend; }

GpuBackend* installed_gpu_backend() { return installed; }

GpuBackend& gpu_backend() {
  // Every caller passes through this static, so none sees a backend whose kernels are still
  // loading.
  static const std::string failure = installed != nullptr ? "" : load_gpu_library();
  if (installed == nullptr) {
    throw DeviceError(text("hotops has no GPU kernels here (", failure,
                           "); reinstall it with nvcc on the PATH and HOTOPS_CUDA_ARCHS set"));
  }
  return *installed;
}

}  // namespace hotops
