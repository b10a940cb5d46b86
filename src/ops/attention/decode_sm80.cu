// Decode on tensor cores. A block takes eight query heads of a KV head and a piece of the context;
// its groups take turns through the piece, 16 keys at a time.
//
// Keys and values go from memory straight into the instruction's operands. The columns of a dot
// product may come in any order, and so may those of the result, so each lane uses the 16 bytes
// that it loaded. The result is built transposed (V^T P^T): that needs half the registers, and P^T
// is then already where the scores were.
#include "gpu/mma.h"
#include "gpu/reduce.h"
#include "ops/attention/pieces.h"

namespace hotops::gpu {
namespace {

constexpr int kHeads = 8;
constexpr int kKeys = 16;

template <class T, int D>
class KeyTile {
 public:
  HOTOPS_DEVICE KeyTile(const AnyAttention& p, int kv_head) : p_(p), kv_head_(kv_head) {}

  // Lane l knows the place of key l % 16. A hidden key loads as zeros.
  HOTOPS_DEVICE void load_keys(KeyPlace places) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      load_row<32>(keys_[half], p_.key_cache, places, 8 * half + g_, 8 * t_);
  }

  HOTOPS_DEVICE void load_values(KeyPlace places) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      live_[i] = load_row<64>(values_[i], p_.value_cache, places, key_of(i), 8 * g_);
  }

  // This lane's four keys: it has head g's scores for them.
  HOTOPS_DEVICE int key_of(int i) const { return i / 2 * 8 + 2 * t_ + i % 2; }
  HOTOPS_DEVICE bool live(int i) const { return live_[i]; }

  // `query` holds this lane's packs of head g, a group's width apart.
  HOTOPS_DEVICE Floats<4> products(const Pack<T>* query) const {
    float sums[2][4] = {};
#pragma unroll
    for (int c = 0; c < D / 32; ++c) {
      const uint4 q = query[c * kGroupLanes].bits;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 k = keys_[half][c].bits;
        mma<T>(sums[half], {q.x, 0, q.y, 0}, k.x, k.y);
        mma<T>(sums[half], {q.z, 0, q.w, 0}, k.z, k.w);
      }
    }
    return {{sums[0][0], sums[0][1], sums[1][0], sums[1][1]}};
  }

  // weighted[c][w] holds columns 64 c + 8 g + 2 w and the next, for heads 2 t and 2 t + 1.
  HOTOPS_DEVICE void add_values(float (&weighted)[D / 64][4][4], const Floats<4>& shares) const {
    const uint32_t first = pack_pair<T>(shares[0], shares[1]);
    const uint32_t second = pack_pair<T>(shares[2], shares[3]);
    const auto lows = [](uint32_t a, uint32_t b) { return (a & 0xffffU) | b << 16; };
    const auto highs = [](uint32_t a, uint32_t b) { return a >> 16 | (b & 0xffff0000U); };
#pragma unroll
    for (int c = 0; c < D / 64; ++c) {
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        uint32_t v[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint4 bits = values_[i][c].bits;
          v[i] = w == 0 ? bits.x : w == 1 ? bits.y : w == 2 ? bits.z : bits.w;
        }
        mma<T>(weighted[c][w],
               {lows(v[0], v[1]), highs(v[0], v[1]), lows(v[2], v[3]), highs(v[2], v[3])}, first,
               second);
      }
    }
  }

 private:
  template <int Step>
  HOTOPS_DEVICE bool load_row(Pack<T> (&packs)[D / Step], const View<3>& cache, KeyPlace places,
                              int key, int column) const {
    const KeyPlace place{shuffle(places.block, key), shuffle(places.offset, key)};
    const T* row = cache.at<T>(place.block, place.offset, kv_head_) + column;
    const int width = place ? p_.head_size - column : 0;
#pragma unroll
    for (int c = 0; c < D / Step; ++c)
      packs[c] = c * Step < width ? Pack<T>::stream(row + c * Step) : Pack<T>{};
    return static_cast<bool>(place);
  }

  const AnyAttention& p_;
  const int kv_head_;
  const int g_ = lane_index() / 4;
  const int t_ = lane_index() % 4;
  Pack<T> keys_[2][D / 32];
  Pack<T> values_[4][D / 64];
  bool live_[4] = {};
};

template <class T, int D>
__global__ void __launch_bounds__(AttentionPolicy::kMaxThreads, D == 256 ? 1 : 2)
    decode(AnyAttention p, Pieces pieces) {
  constexpr int kRow = D + 4;  // floats; spreads the heads over the banks
  const int g = lane_index() / 4;
  const int t = lane_index() % 4;
  const int head_tiles = ceil_div(p.group(), kHeads);
  const int tile = static_cast<int>(blockIdx.x % (p.kv_heads * head_tiles));
  const int piece = static_cast<int>(blockIdx.x / (p.kv_heads * head_tiles) % pieces.launched);
  const int64_t sequence = blockIdx.x / (p.kv_heads * head_tiles) / pieces.launched;
  const int kv_head = tile / head_tiles;
  const int first_head = kv_head * p.group() + tile % head_tiles * kHeads;
  const int heads = lesser(p.group() - tile % head_tiles * kHeads, kHeads);
  const int head = first_head + lesser(g, heads - 1);
  auto* sums = shared_memory<float>();  // [groups][kHeads][kRow]; until the end, each lane's query
  auto* masses = reinterpret_cast<Mass*>(sums + group_count() * kHeads * kRow);
  auto* query = reinterpret_cast<Pack<T>*>(sums + group_index() * kHeads * kRow) + lane_index();
  await_previous_kernel();

  const int keys = key_count(p, sequence);
  const float slope = slope_of(p, head);
  const KeyRange range = pieces.piece(visible_keys(p, keys - 1, keys), piece);
  if (pieces.values != nullptr && range.begin >= range.end) return;
  const auto find_places = [&](int first) {
    const int key = first + lane_index() % kKeys;
    return key < range.end ? find_key(p, sequence, key) : KeyPlace{};
  };
  Pack<T> own_query[D / 32];
#pragma unroll
  for (int c = 0; c < D / 32; ++c) {
    if (32 * c + 8 * t < p.head_size)
      own_query[c] = Pack<T>::load(p.query.at<T>(sequence, head) + 32 * c + 8 * t);
  }

  // Keys are asked for as soon as the last ones are used, and so are values.
  const int step = group_count() * kKeys;
  int first = range.begin + group_index() * kKeys;
  KeyPlace places = find_places(first);
  KeyPlace next = find_places(first + step);
  KeyTile<T, D> in_flight(p, kv_head);
  in_flight.load_keys(places);
  in_flight.load_values(places);
#pragma unroll
  for (int c = 0; c < D / 32; ++c) query[c * kGroupLanes] = own_query[c];

  Mass mass;  // of head g; the sum covers this lane's keys
  float weighted[D / 64][4][4] = {};
  const auto rescale = [&](float max) {
    const float shrink = fast_exp2(mass.max - finite_or_zero(max));
    mass = {max, mass.sum * shrink};
    const float of_heads[2] = {shuffle(shrink, 8 * t), shuffle(shrink, 8 * t + 4)};
#pragma unroll
    for (int i = 0; i < D / 4; ++i) weighted[i / 16][i / 4 % 4][i % 4] *= of_heads[i % 2];
  };
  for (; first < range.end; first += step) {
    Floats<4> scores = in_flight.products(query);
    places = next;
    in_flight.load_keys(places);
    next = find_places(first + 2 * step);

    float max = mass.max;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int distance = keys - 1 - first - in_flight.key_of(i);
      scores[i] = in_flight.live(i) ? score_of(p, scores[i], slope, distance) : -kInfinity;
      max = fmaxf(max, scores[i]);
    }
    rescale(lane_max(max, 4));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scores[i] = fast_exp2(scores[i] - finite_or_zero(mass.max));
      mass.sum += scores[i];
    }
    in_flight.add_values(weighted, scores);
    in_flight.load_values(places);
  }

  // Bring the groups to one maximum, and add them up.
  Mass* own_mass = masses + group_index() * kHeads + g;
  if (t == 0) own_mass->max = mass.max;
  block_barrier();
  float max = -kInfinity;
  for (int group = 0; group < group_count(); ++group)
    max = fmaxf(max, masses[group * kHeads + g].max);
  rescale(max);
  mass.sum = lane_sum(mass.sum, 4);
  if (t == 0) own_mass->sum = mass.sum;
#pragma unroll
  for (int c = 0; c < D / 64; ++c) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int odd = i % 2;
      const auto& low = weighted[c][i / 2 * 2];
      const auto& high = weighted[c][i / 2 * 2 + 1];
      Pack<float>::round({{low[odd], low[2 + odd], high[odd], high[2 + odd]}})
          .store(sums + (group_index() * kHeads + 2 * t + odd) * kRow + 64 * c + 8 * g + i / 2 * 4);
    }
  }
  block_barrier();

  // Every lane still serves head g, whose maximum it knows.
  if (g >= heads) return;
  mass.sum = 0;
  for (int group = 0; group < group_count(); ++group) mass.sum += masses[group * kHeads + g].sum;
  for (int column = 16 * group_index() + 4 * t; column < p.head_size;
       column += 16 * group_count()) {
    Floats<4> total{};
    for (int group = 0; group < group_count(); ++group) {
      const auto part = Pack<float>::load(sums + (group * kHeads + g) * kRow + column).values();
#pragma unroll
      for (int i = 0; i < 4; ++i) total[i] += part[i];
    }
    pieces.store<T>(p, sequence, head, piece, column, total, mass);
  }
}

void run(Call& call, const DecodeProblem& specific, const AttentionPolicy& policy) {
  const AnyAttention problem = any_attention(specific);
  const Pieces pieces = plan_pieces(call, problem, policy);
  const int64_t blocks =
      problem.sequences * pieces.launched * problem.kv_heads * ceil_div(problem.group(), kHeads);
  with_half_type(problem.dtype, [&](auto element) {
    with_constant<64, 128, 256>(padded_head_size(problem.head_size), [&](auto columns) {
      launch(call, decode<decltype(element), decltype(columns)::value>, blocks, policy, problem,
             pieces);
    });
  });
  merge_pieces(call, problem, pieces);
}

HOTOPS_PROVIDE(decode_attention_kernel, GpuTier::sm80, run);

}  // namespace
}  // namespace hotops::gpu
