// Flash attention with the queries on the lanes: keys and values are never transposed, and the
// softmax needs no sums across lanes. A "row" is one query head of one token, tokens outermost.
#include <vector>

#include "cpu/threads.h"
#include "ops/attention/cpu.h"

namespace hotops::HOTOPS_ISA {
namespace {

constexpr int kBlockRows = 128;  // that share each widened tile of keys and values
constexpr int kTileKeys = 48;
constexpr int kBlockPanels = kBlockRows / kPanelWidth;
static_assert(kTileKeys % kTileRows == 0);

struct Block {
  int64_t sequence;
  int64_t first_token;  // of the sequence
  int64_t first_row;    // within the sequence
  int rows;
  int first_position;  // of the sequence's first query
  int length;
};

// kPanelWidth rows, on their way through the keys.
struct Panel {
  int rows;
  int first_position, last_position;
  KeyRange keys;
  Ints positions[kPanelVectors];
  PanelRow slopes, peaks, totals;
  PanelRow* queries;  // [width]
  PanelRow* sums;     // [width]
};

// A head in whole vectors, with room for a last tile that overhangs.
int padded_width(const PrefillProblem& p) { return round_up(p.head_size + kTileRows, kLanes); }

// All of a worker's memory, in PanelRows: queries and sums, then a tile of keys and of values.
int64_t memory_length(const PrefillProblem& p) {
  return 2 * padded_width(p) * (kBlockPanels + ceil_div(kTileKeys, kPanelWidth));
}

// One block of rows against one KV head.
class BlockAttention {
 public:
  BlockAttention(const PrefillProblem& p, const Block& block, int kv_head, PanelRow* memory)
      : p_(p), block_(block), kv_head_(kv_head), width_(padded_width(p)), memory_(memory) {
    keys_ = reinterpret_cast<float*>(memory + 2 * kBlockPanels * width_);
    values_ = keys_ + kTileKeys * width_;
  }

  template <class T>
  void run() {
    Panel panels[kBlockPanels];
    const int count = ceil_div(block_.rows, kPanelWidth);
    for (int i = 0; i < count; ++i) panels[i] = start<T>(i);

    // A tile's overhang reads past the head, and a stray subnormal there would be slow.
    std::fill_n(values_, kTileKeys * width_, 0.F);
    const int end = panels[count - 1].keys.end;
    for (int first = panels[0].keys.begin; first < end; first += kTileKeys) {
      p_.fp8_cache ? widen_tile<Float8>({first, end}) : widen_tile<T>({first, end});
      for (int i = 0; i < count; ++i) attend(panels[i], first);
    }
    for (int i = 0; i < count; ++i) finish<T>(panels[i], i * kPanelWidth);
  }

 private:
  int query_of(int row) const { return static_cast<int>((block_.first_row + row) / p_.group()); }
  int64_t token_of(int row) const { return block_.first_token + query_of(row); }
  int head_of(int row) const {
    return kv_head_ * p_.group() + static_cast<int>((block_.first_row + row) % p_.group());
  }

  // The first tile of the range.
  template <class Stored>
  void widen_tile(KeyRange range) const {
    const Stored* keys[kTileKeys];
    const Stored* values[kTileKeys];
    const PageWalk<Stored> pages(p_, p_.block_size, block_.sequence, kv_head_);
    pages.locate(range, kTileKeys, keys, values);
    for (int j = 0; j < lesser(round_up(range.size(), kTileRows), kTileKeys); ++j) {
      widen(keys_ + j * width_, keys[j], p_.head_size);
      widen(values_ + j * width_, values[j], p_.value_size);
    }
  }

  template <class T>
  Panel start(int index) const {
    Panel panel = {};
    panel.rows = lesser(block_.rows - index * kPanelWidth, kPanelWidth);
    panel.queries = memory_ + 2 * index * width_;
    panel.sums = panel.queries + width_;
    const T* queries[kPanelWidth];
    for (int r = 0; r < kPanelWidth; ++r) {
      const int row = index * kPanelWidth + lesser(r, panel.rows - 1);
      queries[r] = p_.query.at<T>(token_of(row), head_of(row));
      panel.last_position = block_.first_position + query_of(row);
      panel.positions[r / kLanes][r % kLanes] = panel.last_position;
      panel.peaks.vectors[r / kLanes][r % kLanes] = kLowestPeak;
      if (p_.alibi_slopes) {
        panel.slopes.vectors[r / kLanes][r % kLanes] = p_.alibi_slopes.load(head_of(row));
      }
    }
    panel.first_position = panel.positions[0][0];
    panel.keys = visible_keys(p_, block_.length, panel.first_position, panel.last_position);
    fill_panel(panel.queries, panel.rows, p_.head_size,
               [&](int r, int64_t k, auto count) { return load(queries[r] + k, count); });
    std::fill_n(panel.sums, width_, PanelRow{});
    return panel;
  }

  // Takes in the widened tile, whose first key is `first`.
  void attend(Panel& panel, int first) const {
    const int keys = lesser(panel.keys.end - first, kTileKeys);
    if (keys <= 0 || first + keys <= panel.keys.begin) return;

    PanelRow scores[kTileKeys];
    for (int j = 0; j < keys; j += kTileRows) {
      panel_tile(keys_ + j * width_, width_, 1, panel.queries, p_.head_size,
                 [&](int r, int v, Floats sum) { scores[j + r].vectors[v] = sum; });
    }
    PanelRow shrink;
    for (int v = 0; v < kPanelVectors; ++v)
      shrink.vectors[v] = weigh(panel, v, first, keys, scores);
    for (int column = 0; column < p_.value_size; column += kTileRows) {
      PanelRow* sums = panel.sums + column;
      panel_tile(values_ + column, 1, width_, scores, keys, [&](int r, int v, Floats sum) {
        sums[r].vectors[v] = sums[r].vectors[v] * shrink.vectors[v] + sum;
      });
    }
  }

  // Turns products into weights, and returns what earlier sums must be multiplied by.
  Floats weigh(Panel& panel, int v, int first, int keys, PanelRow* scores) const {
    const int left = p_.window_left < 0 ? INT32_MAX : p_.window_left;
    const int right = p_.window_right < 0 ? INT32_MAX : p_.window_right;
    const bool hides_some =
        panel.last_position - first > left || first + keys - 1 - panel.first_position > right;
    const Floats old_peak = panel.peaks.vectors[v];
    Floats peak = old_peak;
    for (int j = 0; j < keys; ++j) {
      const Ints distance = panel.positions[v] - (first + j);
      Floats logits = logits_of(p_, scores[j].vectors[v], distance, panel.slopes.vectors[v]);
      if (hides_some) {
        logits = distance > left ? broadcast(-kInfinity) : logits;
        logits = distance < -right ? broadcast(-kInfinity) : logits;
      }
      peak = max(peak, logits);
      scores[j].vectors[v] = logits;
    }
    Floats total = {};
    for (int j = 0; j < keys; ++j) total += scores[j].vectors[v] = exp(scores[j].vectors[v] - peak);
    const Floats shrink = exp(old_peak - peak);
    panel.peaks.vectors[v] = peak;
    panel.totals.vectors[v] = panel.totals.vectors[v] * shrink + total;
    return shrink;
  }

  template <class T>
  void finish(const Panel& panel, int first_row) const {
    auto* const sums = reinterpret_cast<float*>(panel.queries);  // which are done with
    read_panel(sums, width_, panel.sums, p_.value_size);
    for (int r = 0; r < panel.rows; ++r) {
      const Softmax softmax{panel.peaks.vectors[r / kLanes][r % kLanes],
                            panel.totals.vectors[r / kLanes][r % kLanes]};
      finish_row<T>(p_, p_.value_size, token_of(first_row + r), head_of(first_row + r), softmax,
                    sums + r * width_);
    }
  }

  const PrefillProblem& p_;
  const Block& block_;
  int kv_head_;
  int width_;
  PanelRow* memory_;
  float* keys_;    // [kTileKeys, width]
  float* values_;  // the same
};

void run(Call& call, const PrefillProblem& p) {
  std::vector<Block> blocks;
  int64_t work = 0;
  for (int64_t s = 0; s < p.sequences; ++s) {
    const int64_t first_token = p.cu_seqlens.integer(s);
    const int64_t queries = p.cu_seqlens.integer(s + 1) - first_token;
    const auto length = static_cast<int>(p.seq_lens.integer(s));
    const int64_t rows = queries * p.group();
    work += queries * length * p.query_heads * p.head_size;
    // Later rows see more keys, and long tasks should start first.
    for (int64_t row = round_up(rows, kBlockRows) - kBlockRows; row >= 0; row -= kBlockRows) {
      blocks.push_back({s, first_token, row, static_cast<int>(lesser(rows - row, kBlockRows)),
                        static_cast<int>(length - queries), length});
    }
  }
  const Workers workers(call, static_cast<int64_t>(blocks.size()) * p.kv_heads, work);
  auto* const memory = call.scratch<PanelRow>(workers.count() * memory_length(p));
  workers.run([&](int64_t task, int64_t worker) {
    BlockAttention attention(p, blocks[task / p.kv_heads], task % p.kv_heads,
                             memory + worker * memory_length(p));
    with_float_type(p.dtype, [&](auto type) { attention.run<decltype(type)>(); });
  });
}

HOTOPS_PROVIDE(prefill_attention_kernel, CpuIsa::HOTOPS_ISA, run);

}  // namespace
}  // namespace hotops::HOTOPS_ISA
