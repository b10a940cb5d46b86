// Two kernels. The first multiplies the codes, and writes an upper bound for each logit.
// At least k logits reach the k-th best of its lower bounds, so the second recomputes those tokens
// whose upper bounds reach that floor. Rounding keeps the order, so it compares rounded bounds.
#include "gpu/mma.h"
#include "ops/sampling/draw.h"
#include "ops/screen/kernels.h"
#include "ops/screen/rounding.h"

namespace hotops::gpu {
namespace {

constexpr int kThreads = ScreenPolicy::kThreads;
constexpr int kGroups = ScreenPolicy::kGroups;
constexpr int kMostRows = ScreenPolicy::kMostRows;
constexpr int kHands = ScreenPolicy::kHands;
constexpr int kTileTokens = ScreenPolicy::kTileTokens;
constexpr int kBand = 4;  // tokens whose codes a group of lanes reads side by side

struct BoundsHeader {
  RoundedRow rows[kMostRows];
  uint32_t bests[kMostRows][kGroups];
};
static_assert(sizeof(BoundsHeader) % kPackBytes == 0);

// The rounded rows of x. Each has its even packs and then its odd ones, so that lanes which take
// two packs each meet no bank twice.
template <int Rows>
struct Inputs {
  uint4* packs;
  int pairs;

  HOTOPS_DEVICE uint4& at(int row, int pair, int half) const {
    return packs[(2 * row + half) * pairs + pair];
  }

  // Lane kBand * row + i gets the sum of that row with the band's i-th token.
  HOTOPS_DEVICE float multiply(const uint4* const (&codes)[kBand]) const {
    int sums[Rows][kBand] = {};
#pragma unroll 1
    for (int pair = lane_index(); pair < pairs; pair += kGroupLanes) {
      uint4 own[kBand];
#pragma unroll
      for (int i = 0; i < kBand; ++i) own[i] = load_once(codes[i] + pair);
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        const uint4 a = at(row, pair, 0), b = at(row, pair, 1);
#pragma unroll
        for (int i = 0; i < kBand; ++i) {
          int& sum = sums[row][i];
          sum = add_byte_products({a.x, a.y}, own[i].x, sum);
          sum = add_byte_products({a.z, a.w}, own[i].y, sum);
          sum = add_byte_products({b.x, b.y}, own[i].z, sum);
          sum = add_byte_products({b.z, b.w}, own[i].w, sum);
        }
      }
    }
    float totals[Rows * kBand], own = 0;
#pragma unroll
    for (int i = 0; i < Rows * kBand; ++i)
      totals[i] = static_cast<float>(sums[i / kBand][i % kBand]);
    lane_sum_each(totals, kGroupLanes);
#pragma unroll
    for (int i = 0; i < Rows * kBand; ++i) own = lane_index() == i ? totals[i] : own;
    return own;
  }
};

// `bests` gets each block's best lower bound for each row, as ordered() has it.
template <class T, int Rows>
__global__ void __launch_bounds__(kThreads, 4) find_bounds(ScreenProblem p, uint32_t* bests) {
  auto& header = *shared_memory<BoundsHeader>();
  const auto depth = static_cast<int>(p.depth), vocabulary = static_cast<int>(p.weight_rows);
  const Inputs<Rows> inputs{reinterpret_cast<uint4*>(&header + 1), depth / kPackBytes};
  int first = (group_index() * kHands + static_cast<int>(blockIdx.x)) * kBand;
  if (lane_index() < 2 && first + lane_index() < vocabulary)
    prefetch(p.codes.at<int8_t>(first + lane_index()), depth);
  await_previous_kernel();

  if (const int row = group_index(); row < Rows) {
    const auto store = [&](int column, const int(&values)[8]) {
      const auto word = [&](int i) { return (values[i] & 0xffffU) | values[i + 1] * 0x10000U; };
      inputs.at(row, column / 16, column / 8 % 2) = {word(0), word(2), word(4), word(6)};
    };
    const RoundedRow x = round_row<kMostInput>(p.x.at<T>(lesser(row, p.rows - 1)), depth, store);
    if (lane_index() == 0) header.rows[row] = x;
  }
  block_barrier();

  const int row = lane_index() / kBand;
  const RoundedRow x = header.rows[row % Rows];
  float best = -kInfinity;
  for (; first < vocabulary; first += kGroups * kHands * kBand) {
    const uint4* codes[kBand];
#pragma unroll
    for (int i = 0; i < kBand; ++i)
      codes[i] =
          reinterpret_cast<const uint4*>(p.codes.at<int8_t>(lesser(first + i, vocabulary - 1)));
    const int token = first + lane_index() % kBand;
    const float* span = p.spans.at<float>(lesser(token, vocabulary - 1));
    const float scale = span[0], error = span[1] * x.norm;
    const float sum = inputs.multiply(codes);
    if (row >= p.rows || token >= vocabulary) continue;
    p.bounds.at<T>(row)[token] = from_float<T>((sum + error) * x.scale * scale);
    const float least = (sum - error) * x.scale * scale;
    if (least < kInfinity) best = fmaxf(best, least);
  }
  best = lane_max(best, kBand);
  if (row < Rows && lane_index() % kBand == 0)
    header.bests[row][group_index()] = ordered(to_float(from_float<T>(best)));
  block_barrier();
  if (group_index() < p.rows) {
    const uint32_t top = group_max(header.bests[group_index()][lane_index() % kGroups]);
    if (lane_index() == 0) bests[group_index() * kHands + blockIdx.x] = top;
  }
}

struct RescoreHeader {
  int tokens[ScreenPolicy::kPassTokens];
  float sums[kGroups][kMostRows][kTileTokens];
  float floors[kMostRows];
  int count;
};
static_assert(sizeof(RescoreHeader) <= ScreenPolicy::kHeaderBytes);

// The k-th largest of a row's bests. A group of lanes settles it bit by bit, as far as T has bits.
template <class T>
HOTOPS_DEVICE float kth_best(const uint32_t* bests, int k) {
  constexpr uint32_t kLastBit = std::is_same_v<T, BFloat16> ? 1 << 16 : 1 << 13;
  uint32_t own[kHands / kGroupLanes], floor = 0;
#pragma unroll
  for (int i = 0; i < kHands / kGroupLanes; ++i) own[i] = bests[i * kGroupLanes + lane_index()];
#pragma unroll 1
  for (uint32_t bit = 1U << 31; bit >= kLastBit; bit /= 2) {
    int above = 0;
#pragma unroll
    for (const uint32_t best : own) above += best >= (floor | bit) ? 1 : 0;
    if (lane_sum(above) >= k) floor |= bit;
  }
  return unordered(floor);
}

template <class T>
class Rescorer {
 public:
  HOTOPS_DEVICE Rescorer(const ScreenProblem& p, int runs)
      : p_(p),
        header_(*shared_memory<RescoreHeader>()),
        depth_(static_cast<int>(p.depth)),
        runs_(runs),
        weights_(reinterpret_cast<T*>(shared_memory<char>() + ScreenPolicy::kHeaderBytes)),
        x_(weights_ + kTileTokens * ScreenPolicy::pitch(depth_)) {}

  HOTOPS_DEVICE void find_floors(const uint32_t* bests) const {
    if (const int row = group_index(); row < p_.rows) {
      fetch(x_, row, p_.x.template at<T>(row));
      const float floor = kth_best<T>(bests + row * kHands, p_.top_k);
      if (lane_index() == 0) header_.floors[row] = floor;
    }
  }

  // Likely tokens have neighbouring ids, so the blocks take short runs of them in turn.
  HOTOPS_DEVICE int list_tokens(int first) const {
    constexpr int kRun = 16, kLoads = ScreenPolicy::kPassTokens / kThreads;
    const auto vocabulary = static_cast<int>(p_.weight_rows), blocks = static_cast<int>(gridDim.x);
    first += (thread_index() / kRun * blocks + blockIdx.x) * kRun + thread_index() % kRun;
    T bounds[kMostRows][kLoads];
#pragma unroll
    for (int i = 0; i < kMostRows * kLoads; ++i) {
      const int row = i / kLoads, token = first + i % kLoads * blocks * kThreads;
      if (row < p_.rows && token < vocabulary)
        bounds[row][i % kLoads] = p_.bounds.template at<T>(row)[token];
    }
    if (thread_index() == 0) header_.count = 0;
    block_barrier();
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int token = first + i * blocks * kThreads;
      bool is_below = true;  // which NaN is not
#pragma unroll
      for (int row = 0; row < kMostRows; ++row) {
        if (row < p_.rows && token < vocabulary)
          is_below &= to_float(bounds[row][i]) < header_.floors[row];
      }
      if (!is_below) header_.tokens[atomic_add(&header_.count, 1)] = token;
    }
    block_barrier();
    return header_.count;
  }

  // Of `count` listed tokens, up to a tile, from `first` on.
  HOTOPS_DEVICE void rescore(int first, int count) const {
    static_assert(kTileTokens == kGroups);
    const int* const tokens = header_.tokens + first;
    if (group_index() < count)
      fetch(weights_, group_index(), p_.weight.template at<T>(tokens[group_index()]));
    await_copies<0>();
    block_barrier();
    if (group_index() < runs_) multiply_run(count);
    block_barrier();
    const int row = thread_index() / kTileTokens, place = thread_index() % kTileTokens;
    if (row >= p_.rows || place >= count) return;
    float sum = 0;
    for (int run = 0; run < runs_; ++run) sum += header_.sums[run][row][place];
    p_.out.template at<T>(row)[tokens[place]] = from_float<T>(sum);
  }

 private:
  HOTOPS_DEVICE void fetch(T* tile, int row, const T* from) const {
    T* const to = tile + row * ScreenPolicy::pitch(depth_);
    for (int i = lane_index() * Pack<T>::kLength; i < depth_; i += kGroupLanes * Pack<T>::kLength)
      copy_async(to + i, from + i, true);
    commit_copies();
  }

  // Absent rows and tokens repeat the last.
  HOTOPS_DEVICE void multiply_run(int count) const {
    constexpr int kStep = ScreenPolicy::kStepColumns;
    const int pitch = ScreenPolicy::pitch(depth_), lane = lane_index();
    const int length = ceil_div(depth_ / kStep, runs_) * kStep;
    const int end = lesser((group_index() + 1) * length, depth_);
    const T* x = x_ + lesser(lane % 8, static_cast<int>(p_.rows) - 1) * pitch + lane / 8 * 8;
    const T* weights = weights_ + lesser(lane % 8, count - 1) * pitch + lane / 8 * 8;
    float sums[4] = {};
#pragma unroll 4
    for (int column = group_index() * length; column < end; column += kStep) {
      uint32_t a[4], b[4];
      load_matrices(a, x + column);
      load_matrices(b, weights + column);
      mma<T>(sums, {a[0], 0, a[1], 0}, b[0], b[1]);
      mma<T>(sums, {a[2], 0, a[3], 0}, b[2], b[3]);
    }
    if (lane / 4 >= kMostRows) return;
    header_.sums[group_index()][lane / 4][lane % 4 * 2] = sums[0];
    header_.sums[group_index()][lane / 4][lane % 4 * 2 + 1] = sums[1];
  }

  const ScreenProblem& p_;
  RescoreHeader& header_;
  int depth_, runs_;
  T *weights_, *x_;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    rescore_survivors(ScreenProblem p, const uint32_t* bests, int runs) {
  const Rescorer<T> rescorer(p, runs);
  await_previous_kernel();
  rescorer.find_floors(bests);
  for (int first = 0; first < p.weight_rows; first += gridDim.x * ScreenPolicy::kPassTokens) {
    const int count = rescorer.list_tokens(first);
    for (int i = 0; i < count; i += kTileTokens)
      rescorer.rescore(i, lesser(count - i, kTileTokens));
    block_barrier();
  }
  await_copies<0>();
}

void run(Call& call, const ScreenProblem& p, const ScreenPolicy& policy) {
  auto* const bests = call.scratch<uint32_t>(p.rows * kHands);
  with_half_type(p.dtype, [&](auto element) {
    using T = decltype(element);
    with_constant<1, 2, kMostRows>(static_cast<int>(p.rows), [&](auto rows) {
      const auto shared_bytes = static_cast<int>(sizeof(BoundsHeader) + rows * p.depth * 2);
      launch(call, find_bounds<T, rows>, kHands, block_of(kThreads, shared_bytes), p, bests);
    });
    launch(call, rescore_survivors<T>, policy.blocks, policy, p, bests, policy.runs);
  });
}

HOTOPS_PROVIDE(screen_kernel, GpuTier::sm80, run);

}  // namespace
}  // namespace hotops::gpu
