// The memory that an emulated thread and its block own.
#pragma once

#include <cstddef>

#pragma GCC visibility push(hidden)
namespace hotops::emulator {

// Memory that lasts as long as the process, between two stretches that fault.
class Fenced {
 public:
  static constexpr size_t kBytes = 256 << 10;

  Fenced();
  char* begin() const { return begin_; }
  char* end() const { return begin_ + kBytes; }

 private:
  char* begin_;
};

// Saves the caller in `from`, and goes on with `to`.
extern "C" void switch_fiber(void** from, void* to);

// A fiber that will start at `entry`, which must not return.
void* new_fiber(char* stack_top, void (*entry)());

// Fills with what is NaN in every floating dtype, and a huge index.
void poison(void* begin, size_t bytes);

// A block's shared memory. It ends at a fence.
class SharedMemory {
 public:
  void reset(int bytes);
  char* begin() const { return begin_; }
  bool holds(const void* address, int bytes) const;
  // Whether the bytes on both sides that no fence covers are as reset() left them.
  bool margins_intact() const;

 private:
  Fenced memory_;
  char* begin_ = nullptr;
  int bytes_ = 0;
};

// Tells AddressSanitizer, if it is there, whether the bytes may be touched.
void set_addressable(const void* begin, size_t bytes, bool addressable);

}  // namespace hotops::emulator
#pragma GCC visibility pop
