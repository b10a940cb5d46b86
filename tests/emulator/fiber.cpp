#include "fiber.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

#include "core/view.h"

#ifdef SANITIZE
#include <sanitizer/asan_interface.h>
#endif

#ifndef __x86_64__
#error "The emulator switches fibers in x86-64 assembly."
#endif

// swapcontext would make a system call each time.
asm(R"(
  .pushsection .text
  .globl switch_fiber
  .hidden switch_fiber
switch_fiber:
  .irp register, rbp, rbx, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
  pop %\register
  .endr
  ret
  .popsection
)");

namespace hotops::emulator {
namespace {

constexpr uint16_t kPoison = 0x7fe5;
constexpr int kMarginBytes = 1024;

bool poisoned(const char* begin, const char* end) {
  return std::all_of(begin, end, [](const char& byte) {
    return byte == static_cast<char>(kPoison >> reinterpret_cast<uintptr_t>(&byte) % 2 * 8);
  });
}

}  // namespace

Fenced::Fenced() {
  void* span = mmap(nullptr, 3 * kBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (span == MAP_FAILED) throw std::bad_alloc();
  begin_ = static_cast<char*>(span) + kBytes;
  if (mprotect(begin_, kBytes, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
}

void* new_fiber(char* stack_top, void (*entry)()) {
  constexpr int kSavedRegisters = 6;
  void** top = reinterpret_cast<void**>(stack_top);
  top[-1] = nullptr;  // where a call would have left its return address
  top[-2] = reinterpret_cast<void*>(entry);
  return top - 2 - kSavedRegisters;
}

void poison(void* begin, size_t bytes) {
  std::fill_n(static_cast<uint16_t*>(begin), bytes / 2, kPoison);
}

void SharedMemory::reset(int bytes) {
  if (begin_ != nullptr) {
    set_addressable(begin_ - kMarginBytes, memory_.end() - begin_ + kMarginBytes, true);
  }
  bytes_ = bytes;
  begin_ = memory_.end() - round_up(bytes, kPackBytes);
  poison(begin_ - kMarginBytes, memory_.end() - begin_ + kMarginBytes);
  set_addressable(begin_ - kMarginBytes, kMarginBytes, false);
  set_addressable(begin_ + bytes, memory_.end() - begin_ - bytes, false);
}

bool SharedMemory::holds(const void* address, int bytes) const {
  return address >= begin_ && address <= begin_ + bytes_ - bytes;
}

bool SharedMemory::margins_intact() const {
  return poisoned(begin_ - kMarginBytes, begin_) && poisoned(begin_ + bytes_, memory_.end());
}

void set_addressable([[maybe_unused]] const void* begin, [[maybe_unused]] size_t bytes,
                     [[maybe_unused]] bool addressable) {
#ifdef SANITIZE
  (addressable ? __asan_unpoison_memory_region : __asan_poison_memory_region)(begin, bytes);
#endif
}

}  // namespace hotops::emulator
