#include "core/call.h"

#include <algorithm>
#include <iostream>

#include "core/backend.h"
#include "core/settings.h"
#include "hotops/error.h"

namespace hotops {
namespace {

// This thread's latest kernel in a graph, and all that may be written until it ends.
struct CapturedKernel {
  GraphEnd end;
  std::vector<ByteRange> written;
  bool outlasts_next = false;  // it may still run when the kernel after the next one starts
};
thread_local CapturedKernel last_captured;

}  // namespace

Inspection& Inspection::of_this_thread() {
  thread_local Inspection inspection;
  return inspection;
}

Call::Call(const char* op, Context& context, Device device)
    : op_(op),
      operands_(op),
      context_(context),
      device_(device),
      previous_device_(device),
      inspection_(Inspection::of_this_thread()),
      settings_(Settings::current()) {
  GpuBackend* backend = installed_gpu_backend();
  if (inspection_.plan_for) {
    card_ = &*inspection_.plan_for;
  } else if (!device.is_cpu() || (backend != nullptr && backend->takes_cpu_tensors())) {
    card_ = &settings_->card(device);
    previous_device_ = gpu_backend().make_current(device);
  }
}

Call::~Call() {
  context_.release_scratch();
  if (previous_device_.gpu != device_.gpu) installed_gpu_backend()->make_current(previous_device_);
}

CpuIsa Call::cpu_isa() const { return settings_->cpu_isa(); }

Argument Call::argument(const char* name, const Tensor& tensor) const {
  require(static_cast<bool>(tensor), name, " is missing");
  return optional(name, tensor);
}

Argument Call::optional(const char* name, const Tensor& tensor) const {
  return Argument(operands_, name, tensor).on(device_);
}

void Call::refuse(const std::string& message) const {
  throw ArgumentError(text(op_, ": ", message));
}

Tensor Call::readable(const Tensor& indices) {
  if (!indices || plans_only() || (on_gpu() && !settings_->debug())) return {};
  if (!on_gpu() || indices.elements() == 0) return indices;
  int64_t span = 1;
  for (int axis = 0; axis < indices.rank; ++axis) {
    span += (indices.size(axis) - 1) * indices.stride(axis);
  }
  std::vector<char>& bytes = host_copies_.emplace_back(span * size_of(indices.dtype));
  Tensor copy = indices;
  copy.data = bytes.data();
  void* stream = context_.stream(device_);
  return gpu_backend().copy_to_host(copy.data, indices.data, bytes.size(), stream) ? copy
                                                                                   : Tensor{};
}

void Call::require_index(const char* name, int64_t value, int64_t first, int64_t end) const {
  if (value >= end)
    throw IndexError(text(op_, ": ", name, " holds ", value, ", needs less than ", end));
  if (value < first)
    throw IndexError(text(op_, ": ", name, " holds ", value, ", needs at least ", first));
}

void Call::require_indices(const char* name, const Tensor& indices, int64_t first, int64_t end) {
  const View<1> values = readable(indices);
  for (int64_t i = 0; values && i < indices.size(0); ++i) {
    require_index(name, values.integer(i), first, end);
  }
}

void Call::require_offsets(const char* name, const Tensor& cu_seqlens, int64_t tokens) {
  const View<1> offsets = readable(cu_seqlens);
  if (!offsets) return;
  require(offsets.integer(0) == 0, name, " starts at ", offsets.integer(0), ", needs 0");
  for (int64_t i = 1; i < cu_seqlens.size(0); ++i) {
    require_index(name, offsets.integer(i), offsets.integer(i - 1), tokens + 1);
  }
}

bool Call::is_settled(const std::vector<Tensor>& tensors) const {
  if (!on_gpu() || plans_only() || !hardware().dependent_launch) return false;
  const std::optional<GraphEnd> end = gpu_backend().graph_end(context_.stream(device_));
  if (!end || end->node == nullptr) return end.has_value();
  const auto is_written = [](const Tensor& tensor) {
    return std::any_of(last_captured.written.begin(), last_captured.written.end(),
                       [range = ByteRange(tensor)](const ByteRange& x) { return x.meets(range); });
  };
  return *end == last_captured.end && std::none_of(tensors.begin(), tensors.end(), is_written);
}

bool Call::lets_next_start_early() const { return last_captured.outlasts_next = is_settled({}); }

void Call::note_launch() const {
  if (!hardware().dependent_launch) return;
  const std::optional<GraphEnd> end = gpu_backend().graph_end(context_.stream(device_));
  if (!end) return;
  CapturedKernel own{*end, operands_.written_ranges()};
  if (last_captured.outlasts_next)
    own.written.insert(own.written.end(), last_captured.written.begin(),
                       last_captured.written.end());
  last_captured = std::move(own);
}

Tensor Call::scratch(DType dtype, std::initializer_list<int64_t> sizes) {
  Tensor tensor = Tensor::dense(nullptr, dtype, device_, sizes);
  tensor.data = scratch<char>(tensor.elements() * size_of(dtype));
  return tensor;
}

bool Call::inspected() const {
  return inspection_.trace || !inspection_.forced.empty() || settings_->debug();
}

std::optional<size_t> Call::steer(const LaunchRecord& record) const {
  auto forced = inspection_.forced.find(record.kernel + " " + record.shape);
  if (forced == inspection_.forced.end()) forced = inspection_.forced.find(record.kernel);
  if (forced == inspection_.forced.end()) return {};
  const auto found = std::find(record.candidates.begin(), record.candidates.end(), forced->second);
  if (found == record.candidates.end()) return {};
  return found - record.candidates.begin();
}

void Call::report(LaunchRecord record) const {
  record.op = op_;
  if (settings_->debug()) {
    const std::string& choice = record.policy.empty() ? record.target : record.policy;
    std::cerr << text("hotops: ", op_, ": ", record.kernel, " (", record.shape, "): ", choice,
                      "\n");
  }
  if (!inspection_.trace) return;
  // A selector's variants often come to the same for a small shape.
  std::vector<std::string> distinct;
  for (std::string& policy : record.candidates) {
    if (std::count(distinct.begin(), distinct.end(), policy) == 0)
      distinct.push_back(std::move(policy));
  }
  record.candidates = std::move(distinct);
  inspection_.trace->push_back(std::move(record));
}

}  // namespace hotops
