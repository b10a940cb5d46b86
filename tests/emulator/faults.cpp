#include "faults.h"

#include <dlfcn.h>

#include <cstdio>
#include <cstring>

#include "core/text.h"

namespace hotops::emulator {
namespace {

FaultCatcher::Handler current_handler;

void on_signal(int signal, siginfo_t* info, void* context) {
  const auto instruction = static_cast<ucontext_t*>(context)->uc_mcontext.gregs[REG_RIP];
  current_handler(signal, info->si_addr, reinterpret_cast<const void*>(instruction));
}

}  // namespace

FaultCatcher::FaultCatcher(Handler handler) {
  current_handler = handler;
  struct sigaction action {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_NODEFER;
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &action, &previous_[i]);
}

FaultCatcher::~FaultCatcher() {
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &previous_[i], nullptr);
}

std::string source_lines(const void* instruction) {
  Dl_info library{};
  if (dladdr(instruction, &library) == 0) return "";
  const auto offset = static_cast<const char*>(instruction) - static_cast<char*>(library.dli_fbase);
  // The path reaches the shell as a variable, whatever characters it holds.
  setenv("EMULATED_LIBRARY", library.dli_fname, 1);
  const std::string command = text("addr2line -i -s -e \"$EMULATED_LIBRARY\" ", std::hex, offset);
  FILE* output = popen(command.c_str(), "r");
  if (output == nullptr) return "";
  std::string lines;
  for (char line[256]; fgets(line, sizeof(line), output) != nullptr;) {
    lines += " at " + std::string(line, strcspn(line, " \n"));
  }
  pclose(output);
  return lines;
}

}  // namespace hotops::emulator
