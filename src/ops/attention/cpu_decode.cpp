// One query a sequence. A task is a piece of one KV head's context: it reads each key and value
// once, where they lie, for all the query heads that share them.
#include "cpu/threads.h"
#include "ops/attention/cpu.h"

namespace hotops::HOTOPS_ISA {
namespace {

constexpr int kTileKeys = 32;
constexpr int kValueVectors = 4;

// Contexts are cut by the problem alone, so that the result is the same for any number of threads.
constexpr int kLeastPieceKeys = 128;
constexpr int kEnoughTasks = 256;

// The attention of a group's query heads over some of the keys.
struct Partial {
  Softmax* softmax;  // [group]
  float* sums;       // [group, width]
  int width;         // the head size in whole vectors

  Partial skip(int64_t heads) const { return {softmax + heads, sums + heads * width, width}; }
};

KeyRange keys_of(const DecodeProblem& p, int64_t sequence) {
  const auto length = static_cast<int>(p.seq_lens.integer(sequence));
  return visible_keys(p, length, length - 1, length - 1);
}

// Turns a tile's products into weights, and returns what earlier sums must be multiplied by.
// `distance` is that of the first key.
HOTOPS_INLINE float weigh(const DecodeProblem& p, int head, int distance, int keys, float* scores,
                          Softmax& softmax) {
  const Floats slope = broadcast(p.alibi_slopes ? p.alibi_slopes.load(head) : 0);
  Floats peaks = broadcast(softmax.peak);
  for (int j = 0; j < keys; j += kLanes) {
    const Ints key = lane_numbers() + j;
    Floats logits = logits_of(p, load(scores + j), distance - key, slope);
    logits = key < keys ? logits : broadcast(-kInfinity);
    peaks = max(peaks, logits);
    store(scores + j, logits);
  }
  const float peak = max_of(peaks);
  Floats totals = {};
  for (int j = 0; j < keys; j += kLanes) {
    const Floats weights = exp(load(scores + j) - peak);
    totals += weights;
    store(scores + j, weights);
  }
  const float shrink = peak == softmax.peak ? 1 : exp(broadcast(softmax.peak - peak))[0];
  softmax = {peak, softmax.total * shrink + sum_of(totals)};
  return shrink;
}

// For `Vectors` vectors from `column` on: sums = sums * shrink + weights values.
template <int Heads, int Vectors, class T, class Count>
HOTOPS_INLINE void add_values(Partial partial, const float* shrink,
                              const float (*weights)[kTileKeys], const T* const* values, int keys,
                              int64_t column, Count count) {
  Floats sums[Heads][Vectors] = {};
  for (int j = 0; j < keys; ++j) {
    prefetch(values[j + kTileKeys] + column, Vectors * kLanes);
    HOTOPS_UNROLLED
    for (int v = 0; v < Vectors; ++v) {
      const Floats value = load(values[j] + column + v * kLanes, count);
      HOTOPS_UNROLLED
      for (int h = 0; h < Heads; ++h) sums[h][v] += weights[h][j] * value;
    }
  }
  HOTOPS_UNROLLED
  for (int h = 0; h < Heads; ++h) {
    HOTOPS_UNROLLED
    for (int v = 0; v < Vectors; ++v) {
      float* to = partial.skip(h).sums + column + v * kLanes;
      store(to, load(to) * shrink[h] + sums[h][v]);
    }
  }
}

template <class T>
struct Tile {
  int count;     // of live keys
  int distance;  // from the first key to the query
  // The second half is the next tile, to prefetch.
  const T* keys[2 * kTileKeys];
  const T* values[2 * kTileKeys];
};

template <int Heads, class T>
void attend_to_tile(const DecodeProblem& p, int64_t sequence, int first_head, const Tile<T>& tile,
                    Partial partial) {
  const T* queries[Heads];
  for (int h = 0; h < Heads; ++h) queries[h] = p.query.at<T>(sequence, first_head + h);
  float scores[Heads][kTileKeys];
  for (int j = 0; j < round_up(tile.count, kLanes); j += kDotColumns) {
    dot_tile<Heads>(
        queries, tile.keys + j, tile.keys + j + kTileKeys, p.head_size,
        [&](int h, Floats totals) { memcpy(&scores[h][j], &totals, kDotColumns * sizeof(float)); });
  }
  float shrink[Heads];
  for (int h = 0; h < Heads; ++h) {
    shrink[h] = weigh(p, first_head + h, tile.distance, tile.count, scores[h], partial.softmax[h]);
  }
  int column = 0;
  for (; column + kValueVectors * kLanes <= p.head_size; column += kValueVectors * kLanes) {
    add_values<Heads, kValueVectors>(partial, shrink, scores, tile.values, tile.count, column,
                                     Whole{});
  }
  for_each_vector(p.head_size - column, [&](int64_t i, auto count) {
    add_values<Heads, 1>(partial, shrink, scores, tile.values, tile.count, column + i, count);
  });
}

template <class T>
void attend(const DecodeProblem& p, int64_t sequence, int kv_head, int piece, int pieces,
            Partial partial) {
  std::fill_n(partial.softmax, p.group(), Softmax{});
  std::fill_n(partial.sums, p.group() * partial.width, 0.F);
  const KeyRange all = keys_of(p, sequence);
  const int piece_keys = round_up(ceil_div(all.size(), pieces), kTileKeys);
  const int begin = all.begin + piece * piece_keys;
  const int end = begin + lesser(piece_keys, all.end - begin);
  const PageWalk<T> pages(p, p.block_size, sequence, kv_head);
  for (int key = begin; key < end; key += kTileKeys) {
    Tile<T> tile;
    tile.count = lesser(end - key, kTileKeys);
    tile.distance = all.end - 1 - key;
    pages.locate({key, all.end}, 2 * kTileKeys, tile.keys, tile.values);
    for_each_row_tile(0, p.group(), [&](int h, auto heads) {
      attend_to_tile<heads>(p, sequence, kv_head * p.group() + h, tile, partial.skip(h));
    });
  }
}

// Adds one head's later piece to its first.
void merge(Partial into, Partial from) {
  const float peak = greater(into.softmax->peak, from.softmax->peak);
  const float ours = expf(into.softmax->peak - peak);
  const float theirs = expf(from.softmax->peak - peak);
  *into.softmax = {peak, into.softmax->total * ours + from.softmax->total * theirs};
  for (int i = 0; i < into.width; i += kLanes) {
    store(into.sums + i, load(into.sums + i) * ours + load(from.sums + i) * theirs);
  }
}

template <class T>
void finish(const DecodeProblem& p, int64_t sequence, int kv_head, int pieces, Partial partials) {
  for (int h = 0; h < p.group(); ++h) {
    const Partial first = partials.skip(h);
    for (int piece = 1; piece < pieces; ++piece) merge(first, first.skip(piece * p.group()));
    finish_row<T>(p, p.head_size, sequence, kv_head * p.group() + h, *first.softmax, first.sums);
  }
}

template <class T>
void decode(Call& call, const DecodeProblem& p) {
  int64_t keys = 0;
  int longest = 1;
  for (int64_t s = 0; s < p.sequences; ++s) {
    keys += keys_of(p, s).size();
    longest = greater(longest, keys_of(p, s).size());
  }
  const int64_t contexts = p.sequences * p.kv_heads;
  const auto pieces = static_cast<int>(
      lesser(ceil_div(longest, kLeastPieceKeys), ceil_div(kEnoughTasks, contexts)));
  const Workers workers(call, contexts * pieces, 2 * keys * p.query_heads * p.head_size);

  // A whole context is finished at once, so then a partial for each worker is enough.
  const int64_t rows = (pieces == 1 ? workers.count() : contexts * pieces) * p.group();
  const int width = round_up(p.head_size, kLanes);
  const Partial partials{call.scratch<Softmax>(rows), call.scratch<float>(rows * width), width};
  workers.run([&](int64_t task, int64_t worker) {
    const int64_t sequence = task / pieces / p.kv_heads;
    const int kv_head = task / pieces % p.kv_heads;
    const Partial partial = partials.skip((pieces == 1 ? worker : task) * p.group());
    attend<T>(p, sequence, kv_head, task % pieces, pieces, partial);
    if (pieces == 1) finish<T>(p, sequence, kv_head, 1, partial);
  });
  if (pieces == 1) return;
  share_evenly(call, contexts, rows * width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      finish<T>(p, i / p.kv_heads, i % p.kv_heads, pieces, partials.skip(i * pieces * p.group()));
    }
  });
}

void run(Call& call, const DecodeProblem& p) {
  with_float_type(p.dtype, [&](auto type) { decode<decltype(type)>(call, p); });
}

HOTOPS_PROVIDE(decode_attention_kernel, CpuIsa::HOTOPS_ISA, run);

}  // namespace
}  // namespace hotops::HOTOPS_ISA
