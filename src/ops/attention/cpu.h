// What both attention kernels do with a sequence, a score and a finished row.
#pragma once

#include "cpu/functions.h"
#include "cpu/tiles.h"
#include "ops/attention/kernels.h"

namespace hotops::HOTOPS_ISA {

struct KeyRange {
  int begin = 0;
  int end = 0;

  int size() const { return greater(end - begin, 0); }
};

// The keys that some query sees, of those at the positions from `first` to `last`.
inline KeyRange visible_keys(const AttentionArguments& p, int length, int first, int last) {
  return {p.window_left < 0 ? 0 : greater(first - p.window_left, 0),
          p.window_right < 0 ? length : lesser(last + p.window_right + 1, length)};
}

// Where one KV head's rows lie, for keys that are visited in order.
template <class T>
class PageWalk {
 public:
  PageWalk(const AttentionArguments& p, int block_size, int64_t sequence, int kv_head)
      : p_(p), block_size_(block_size), sequence_(sequence), kv_head_(kv_head) {}

  // Fills `count` pointers of each kind. Those past the range, which has keys, repeat its last.
  void locate(KeyRange range, int count, const T** keys, const T** values) const {
    const int live = lesser(range.size(), count);
    int page = range.begin / block_size_;
    int offset = range.begin % block_size_;
    for (int i = 0; i < live; ++page, offset = 0) {
      const int64_t block = p_.block_tables.integer(sequence_, page);
      for (; offset < block_size_ && i < live; ++offset, ++i) {
        keys[i] = p_.key_cache.template at<T>(block, offset, kv_head_);
        values[i] = p_.value_cache.template at<T>(block, offset, kv_head_);
      }
    }
    std::fill(keys + live, keys + count, keys[live - 1]);
    std::fill(values + live, values + count, values[live - 1]);
  }

 private:
  const AttentionArguments& p_;
  int block_size_;
  int64_t sequence_;
  int kv_head_;
};

// Logits from products of query and key. `distance` is the query's position less the key's.
HOTOPS_INLINE Floats logits_of(const AttentionArguments& p, Floats products, Ints distance,
                               Floats slope) {
  Floats logits = products * p.scale;
  if (p.softcap > 0) logits = p.softcap * tanh(logits * (1 / p.softcap));
  if (p.alibi_slopes) logits -= slope * abs(__builtin_convertvector(distance, Floats));
  return logits;
}

// Where a running maximum starts. Being finite, it gives hidden keys the weight 0 and never NaN.
constexpr float kLowestPeak = -__FLT_MAX__;

// A row's softmax so far: its weights are exp(logit - peak), and add up to `total`.
struct Softmax {
  float peak = kLowestPeak;
  float total = 0;
};

// Writes the result of one query head, given the weighted sum of its values.
template <class T>
void finish_row(const AttentionArguments& p, int value_size, int64_t token, int head,
                Softmax softmax, const float* sums) {
  T* out = p.out.at<T>(token, head);
  if (softmax.total == 0) {
    std::fill_n(out, value_size, T{});
    if (p.lse) *p.lse.at<float>(head, token) = -kInfinity;
    return;
  }
  float factor = 1;
  if (p.sinks) {
    const float sink = p.sinks.load(head);
    const float peak = greater(softmax.peak, sink);
    factor = expf(softmax.peak - peak);
    const float sink_weight = sink == peak ? 1 : expf(sink - peak);  // inf - inf would be NaN
    softmax = {peak, softmax.total * factor + sink_weight};
  }
  factor = factor / softmax.total * p.value_scale;
  if (p.lse) *p.lse.at<float>(head, token) = softmax.peak + logf(softmax.total);
  const T* gate = p.gate ? p.gate.at<T>(token, head) : nullptr;
  for_each_vector(value_size, [=](int64_t i, auto count) {
    Floats y = load(sums + i, count) * factor;
    if (gate != nullptr) y *= sigmoid(load(gate + i, count));
    store(out + i, y, count);
  });
}

}  // namespace hotops::HOTOPS_ISA
