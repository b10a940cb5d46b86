// One query a sequence. A unit of work is a piece of one KV head's context: it reads each key and
// value once, where they lie, for all the query heads that share them. An FP8 cache is widened
// a tile at a time.
#include "core/invariance.h"
#include "cpu/threads.h"
#include "ops/attention/cpu.h"

namespace hotops::HOTOPS_ISA {
namespace {

constexpr int kTileKeys = 32;
constexpr int kValueVectors = 4;

// Contexts are cut by the problem alone, so that the result is the same for any number of threads.
constexpr int kLeastPieceKeys = 128;
constexpr int kEnoughUnits = 256;

constexpr int kMostSpanHeads = 8;         // so that their next tiles fit L2
constexpr int kSequenceCost = kTileKeys;  // in keys, beyond its own

// The attention of neighbouring query heads over some of the keys.
struct Partial {
  Softmax* softmax;  // [heads]
  float* sums;       // [heads, width]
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

  void move_to_next_head(const DecodeProblem& p) {
    for (const T*& key : keys) key += p.key_cache.stride[2];
    for (const T*& value : values) value += p.value_cache.stride[2];
  }
};

// `memory` is [2, kTileKeys, width].
Tile<float> widened(const DecodeProblem& p, const Tile<Float8>& codes, float* memory, int width) {
  const auto widen_rows = [&](const float** rows, float* to, const Float8* const* from) {
    for (int j = 0; j < codes.count; ++j) {
      prefetch(from[j + kTileKeys], p.head_size);
      widen(to + j * width, from[j], p.head_size);
    }
    for (int j = 0; j < 2 * kTileKeys; ++j) rows[j] = to + lesser(j, codes.count - 1) * width;
  };
  Tile<float> tile;
  tile.count = codes.count;
  tile.distance = codes.distance;
  widen_rows(tile.keys, memory, codes.keys);
  widen_rows(tile.values, memory + kTileKeys * width, codes.values);
  return tile;
}

template <class T>
const Tile<T>& widened(const DecodeProblem& /*p*/, const Tile<T>& tile, float* /*memory*/,
                       int /*width*/) {
  return tile;
}

// Queries need the type of the tiles that they meet.
template <class T>
Tensor widened_queries(Call& call, const DecodeProblem& p, int width) {
  const Tensor wide = call.scratch(DType::float32, {p.sequences, p.query_heads, width});
  for (int64_t s = 0; s < p.sequences; ++s) {
    for (int head = 0; head < p.query_heads; ++head) {
      widen(View<2>(wide).at<float>(s, head), p.query.at<T>(s, head), p.head_size);
    }
  }
  return wide;
}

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
  for (; column + kValueVectors * kLanes <= p.value_size; column += kValueVectors * kLanes) {
    add_values<Heads, kValueVectors>(partial, shrink, scores, tile.values, tile.count, column,
                                     Whole{});
  }
  for_each_vector(p.value_size - column, [&](int64_t i, auto count) {
    add_values<Heads, 1>(partial, shrink, scores, tile.values, tile.count, column + i, count);
  });
}

// Units of one piece. Their heads take turns tile by tile, as their rows do in most caches.
struct Span {
  int64_t sequence;
  int piece;
  int first_kv_head;
  int kv_heads;
};

// The longest span from `unit` on. Units are numbered by sequence, then piece, then KV head.
Span span_at(const DecodeProblem& p, int pieces, int64_t unit, int64_t end) {
  const auto kv_head = static_cast<int>(unit % p.kv_heads);
  const int64_t piece = unit / p.kv_heads;
  const int64_t heads = lesser(end - unit, lesser(p.kv_heads - kv_head, kMostSpanHeads));
  return {piece / pieces, static_cast<int>(piece % pieces), kv_head, static_cast<int>(heads)};
}

// How many units, from the first on, cost as much as `keys` keys of every head.
int64_t units_for(const DecodeProblem& p, int pieces, int64_t keys) {
  const int64_t each = int64_t{pieces} * p.kv_heads;
  for (int64_t s = 0; s < p.sequences; ++s) {
    const int64_t cost = int64_t{keys_of(p, s).size()} + kSequenceCost;
    if (keys < cost) return s * each + (keys * each + cost / 2) / cost;
    keys -= cost;
  }
  return p.sequences * each;
}

template <class Stored>
void attend(const DecodeProblem& p, Span span, int pieces, Partial partial, float* tile_memory) {
  const int heads = span.kv_heads * p.group();
  const int first_head = span.first_kv_head * p.group();
  std::fill_n(partial.softmax, heads, Softmax{});
  std::fill_n(partial.sums, heads * partial.width, 0.F);
  const KeyRange all = keys_of(p, span.sequence);
  const int piece_keys = round_up(ceil_div(all.size(), pieces), kTileKeys);
  const int begin = all.begin + span.piece * piece_keys;
  const int end = begin + lesser(piece_keys, all.end - begin);
  const PageWalk<Stored> pages(p, p.block_size, span.sequence, span.first_kv_head);
  for (int key = begin; key < end; key += kTileKeys) {
    Tile<Stored> tile;
    tile.count = lesser(end - key, kTileKeys);
    tile.distance = all.end - 1 - key;
    pages.locate({key, all.end}, 2 * kTileKeys, tile.keys, tile.values);
    for (int group = 0; group < heads; group += p.group()) {
      if (group > 0) tile.move_to_next_head(p);
      const auto& wide = widened(p, tile, tile_memory, partial.width);
      for_each_row_tile(group, group + p.group(), [&](int h, auto count) {
        attend_to_tile<count>(p, span.sequence, first_head + h, wide, partial.skip(h));
      });
    }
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

// `partial` is the head's first piece; the next is `query_heads` on.
template <class T>
void finish(const DecodeProblem& p, int64_t sequence, int head, int pieces, Partial partial) {
  for (int piece = 1; piece < pieces; ++piece) merge(partial, partial.skip(piece * p.query_heads));
  finish_row<T>(p, p.value_size, sequence, head, *partial.softmax, partial.sums);
}

template <class T>
void decode(Call& call, DecodeProblem p) {
  int64_t keys = 0;
  int longest = 1;
  for (int64_t s = 0; s < p.sequences; ++s) {
    keys += keys_of(p, s).size();
    longest = greater(longest, keys_of(p, s).size());
  }
  const int64_t contexts = p.sequences * p.kv_heads;
  const int64_t most_pieces = is_batch_invariant() ? 1 : ceil_div(kEnoughUnits, contexts);
  const auto pieces = static_cast<int>(lesser(ceil_div(longest, kLeastPieceKeys), most_pieces));

  // Each thread takes one long run of units, so that what one prefetches serves the next.
  const int64_t tasks = lesser(contexts * pieces, call.context().threads());
  const Workers workers(call, tasks, 2 * keys * p.query_heads * p.head_size);

  // A whole context is finished at once, so then partials for each worker are enough.
  const bool whole = pieces == 1;
  const int64_t rows = (whole ? workers.count() : p.sequences * pieces) * p.query_heads;
  const int width = round_up(p.head_size, kLanes);
  const Partial partials{call.scratch<Softmax>(rows), call.scratch<float>(rows * width), width};
  const int tile_length = p.fp8_cache ? 2 * kTileKeys * width : 0;
  float* tile_memory = nullptr;
  if (p.fp8_cache) {
    tile_memory = call.scratch<float>(workers.count() * tile_length);
    p.query = widened_queries<T>(call, p, width);
  }
  const auto attend_to_span = p.fp8_cache ? attend<Float8> : attend<T>;
  workers.run([&](int64_t task, int64_t worker) {
    const int64_t cost = keys + p.sequences * kSequenceCost;
    const int64_t end = units_for(p, pieces, cost * (task + 1) / tasks);
    for (int64_t unit = units_for(p, pieces, cost * task / tasks); unit < end;) {
      const Span span = span_at(p, pieces, unit, end);
      const Partial partial = partials.skip(whole ? worker * p.query_heads : unit * p.group());
      attend_to_span(p, span, pieces, partial, tile_memory + worker * tile_length);
      for (int h = 0; whole && h < span.kv_heads * p.group(); ++h) {
        finish<T>(p, span.sequence, span.first_kv_head * p.group() + h, 1, partial.skip(h));
      }
      unit += span.kv_heads;
    }
  });
  if (whole) return;
  share_evenly(call, p.sequences * p.query_heads, rows * width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t sequence = i / p.query_heads;
      const auto head = static_cast<int>(i % p.query_heads);
      finish<T>(p, sequence, head, pieces, partials.skip(sequence * pieces * p.query_heads + head));
    }
  });
}

void run(Call& call, const DecodeProblem& p) {
  with_float_type(p.dtype, [&](auto type) { decode<decltype(type)>(call, p); });
}

HOTOPS_PROVIDE(decode_attention_kernel, CpuIsa::HOTOPS_ISA, run);

}  // namespace
}  // namespace hotops::HOTOPS_ISA
