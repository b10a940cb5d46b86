// One call of an op: its checks, and what its kernels need of the caller and the device.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/argument.h"
#include "core/inspection.h"
#include "core/view.h"
#include "hotops/context.h"

namespace hotops {

class Settings;

class Call {
 public:
  Call(const char* op, Context& context, Device device);
  ~Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  const char* op() const { return op_; }
  Context& context() const { return context_; }
  Device device() const { return device_; }
  bool on_gpu() const { return card_ != nullptr; }
  const Hardware& hardware() const { return card_->hardware; }  // on the GPU only
  const Winners& winners() const { return card_->winners; }     // likewise
  CpuIsa cpu_isa() const;
  bool plans_only() const { return inspection_.plan_for.has_value(); }

  // Whether the caller lends one, and no tool forbids it.
  bool has_blas() const { return context_.has_blas() && !inspection_.forbids_blas(); }
  bool has_batched_blas() const {
    return context_.has_batched_blas() && !inspection_.forbids_blas();
  }

  // Both check the device. The second lets the tensor be left out.
  Argument argument(const char* name, const Tensor& tensor) const;
  Argument optional(const char* name, const Tensor& tensor) const;

  template <class... Parts>
  void require(bool holds, const Parts&... message) const {
    if (!holds) refuse(text(message...));
  }
  [[noreturn]] void refuse(const std::string& message) const;

  // An index tensor as the host can read it: always on the CPU, and under HOTOPS_DEBUG on the GPU.
  // Otherwise absent, since reading would wait for the device.
  Tensor readable(const Tensor& indices);

  // Throws unless first <= value < end.
  void require_index(const char* name, int64_t value, int64_t first, int64_t end) const;
  // The same for each value of a vector that is readable.
  void require_indices(const char* name, const Tensor& indices, int64_t first, int64_t end);
  // Throws unless a readable cu_seqlens rises from 0 to at most `tokens`.
  void require_offsets(const char* name, const Tensor& cu_seqlens, int64_t tokens);

  // Whether the next kernel may read these before it waits for the previous one. That is known only
  // in a graph, where the kernels that may still run are ours and write none of them.
  bool is_settled(const std::vector<Tensor>& tensors) const;
  // Whether the next kernel may let the one after it start at once, which hides a brief kernel's
  // launch behind the previous one. If so, is_settled() from then on looks back past it.
  bool lets_next_start_early() const;
  // After each launch of a kernel of ours.
  void note_launch() const;

  // Dirty memory that lasts until the call ends.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(context_.scratch(device_, greater(count, 1) * sizeof(T)));
  }
  Tensor scratch(DType dtype, std::initializer_list<int64_t> sizes);

  // Runs body(begin, end) over [0, count) on the caller's threads.
  template <class Body>
  void parallel_for(int64_t count, Body body) {
    const Context::Task task = [](int64_t begin, int64_t end, void* closure) {
      (*static_cast<Body*>(closure))(begin, end);
    };
    context_.parallel_for(count, task, &body);
  }

  // Describing launches takes time, so it is done only if someone traces, logs or steers them.
  bool inspected() const;
  // The index among record.candidates that was forced, if any.
  std::optional<size_t> steer(const LaunchRecord& record) const;
  void report(LaunchRecord record) const;

 private:
  const char* op_;
  mutable Operands operands_;
  Context& context_;
  Device device_;
  Device previous_device_;
  Inspection& inspection_;
  std::shared_ptr<const Settings> settings_;
  const Card* card_ = nullptr;
  std::vector<std::vector<char>> host_copies_;
};

}  // namespace hotops
