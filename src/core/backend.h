// The core's only way to a GPU. The GPU library supplies it, and its kernels, when it is loaded.
#pragma once

#include <cstddef>
#include <optional>

#include "hotops/hardware.h"

namespace hotops {

// The end of the work that a stream has captured into a graph so far.
struct GraphEnd {
  uint64_t capture = 0;
  const void* node = nullptr;  // null while the graph is empty

  bool operator==(const GraphEnd& other) const {
    return capture == other.capture && node == other.node;
  }
};

class GpuBackend {
 public:
  virtual ~GpuBackend() = default;

  virtual Hardware describe(Device device) = 0;

  // Makes `device` this thread's current one, and returns the one that was.
  virtual Device make_current(Device device) = 0;

  // Waits for the stream and copies. Returns false, doing neither, during a graph's capture.
  virtual bool copy_to_host(void* host, const void* device, size_t bytes, void* stream) = 0;

  // Absent unless the stream is capturing, and its next kernel would follow at most one node.
  virtual std::optional<GraphEnd> graph_end(void* stream) = 0;

  // Changes a kernel of `count` parameters in a graph that is still being captured, if it can.
  virtual void set_last_parameter(const void* node, int count, void* value) = 0;

  // True for an emulator, which runs GPU kernels on CPU tensors.
  virtual bool takes_cpu_tensors() { return false; }
};

// What a card may use, going by the code that its driver has chosen. `source` is the architecture
// that the code was written for, and `machine` the one that it was compiled to, as in 90.
struct GpuCode {
  int source = 0;
  int machine = 0;

  // Only Hopper has the instructions of the sm90 tier, and they have no PTX for later cards.
  GpuTier tier() const {
    if (source == 90 && machine == 90) return GpuTier::sm90;
    return source >= 80 ? GpuTier::sm80 : GpuTier::portable;
  }
  // Older code does not wait for the kernel before it.
  bool has_dependent_launch() const { return source >= 90; }
};

void install_gpu_backend(GpuBackend* backend);
GpuBackend* installed_gpu_backend();

// Loads the GPU library at first use, so that CPU work never starts CUDA. Throws why it cannot.
GpuBackend& gpu_backend();

}  // namespace hotops
