#include "torch/refusal.h"

#include <string>

#include "hotops/error.h"

namespace hotops::torch_host {
namespace {

thread_local std::string last_message;
thread_local bool was_index_error = false;

}  // namespace

void remember_refusal(const std::logic_error& error) {
  last_message = error.what();
  was_index_error = dynamic_cast<const IndexError*>(&error) != nullptr;
}

#pragma GCC visibility push(default)
extern "C" {

const char* hotops_last_refusal() { return last_message.c_str(); }
int hotops_refused_an_index() { return was_index_error ? 1 : 0; }

}  // extern "C"
#pragma GCC visibility pop

}  // namespace hotops::torch_host
