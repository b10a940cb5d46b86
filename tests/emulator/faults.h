// Turns a kernel's crash into a report.
#pragma once

#include <array>
#include <csignal>
#include <string>

#pragma GCC visibility push(hidden)
namespace hotops::emulator {

// While one lives, signals of the CPU go to `handler`, which must not return.
class FaultCatcher {
 public:
  using Handler = void (*)(int signal, const void* address, const void* instruction);

  explicit FaultCatcher(Handler handler);
  ~FaultCatcher();
  FaultCatcher(const FaultCatcher&) = delete;
  FaultCatcher& operator=(const FaultCatcher&) = delete;

 private:
  static constexpr std::array kSignals{SIGSEGV, SIGILL, SIGFPE};

  std::array<struct sigaction, kSignals.size()> previous_{};
};

// " at pack.h:50 at norm.cu:28", innermost first.
std::string source_lines(const void* instruction);

}  // namespace hotops::emulator
#pragma GCC visibility pop
