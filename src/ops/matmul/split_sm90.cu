// linear/split_product.h with packed weights.
//
// A warp decodes one slab into registers, from where wgmma takes it, and meanwhile decodes the next
// step. It turns the slab's scales into a table of factors, a few groups at a time.
#include "ops/linear/split_product.h"
#include "ops/matmul/code_boxes.h"
#include "ops/matmul/factors.h"

namespace hotops::gpu {
namespace split {
namespace {

constexpr int kSegments = Layout::kDepth / kSegmentColumns;
constexpr int kTableGroups = kGroupLanes * kFactorRows / kSlabRows;
static_assert(kTableGroups * factor_bytes(Encoding::int8) == Layout::kWarpTableBytes);

using Fragments = uint32_t[2 * kSegments][4];  // of one slab in a step

struct Views {
  WeightView of_part[kMaxParts];
};

template <class T>
class PackedWeights {
 public:
  using Source = Views;
  static constexpr TileForm kForm = TileForm::packed;

  // A warp past the tile's end repeats its last slab.
  HOTOPS_DEVICE PackedWeights(const Arguments& a, const Views& views, const Tile& tile, Storage& s)
      : a_(a), views_(views), tile_(tile), s_(s) {
    const int row = lesser(shuffle(group_index(), 0) * kSlabRows, a.policy.tile_rows - kSlabRows);
    const int box_rows = Layout::box_rows(a.policy.tile_rows, a.p.gated);
    is_up_ = row >= box_rows;
    slab_ = (is_up_ ? row - box_rows : row) / kSlabRows;
  }

  HOTOPS_DEVICE static int own_row(int lower) { return 2 * own_row_pair() + lower; }

  HOTOPS_DEVICE void prepare(bool multiplies) const {
    if (!multiplies) return;
    if (lane_index() == 0) prefetch(planes(), static_cast<int>(view().layout.codes_start));
    fill_table(tile_.first_step);
  }

  HOTOPS_DEVICE void load(char* to, const Half& half, int step, Barrier& full) const {
    const int step_rows = kSegments * layout().segment_bytes / kTileRowBytes;
    load_box<Eviction::EVICT_FIRST>(to, a_.weights[half.part], full, 0, step * step_rows,
                                    half.row / kSlabRows);
  }

  template <int Count>
  HOTOPS_DEVICE void multiply(int /*warp*/, float (&sums)[Count]) const {
    Ring<Layout::kMaxStages> ring;
    const int end = tile_.first_step + tile_.steps;
#pragma unroll 1
    for (int step = tile_.first_step; step < end;) {
      if (step > tile_.first_step) fill_table(step);
      const int64_t past_table = int64_t{group_of(step) + kTableGroups} << layout().group_shift;
      const auto next = static_cast<int>(lesser(past_table / Layout::kDepth, end));
      with_encoding(layout().encoding, [&](auto kind) {
        multiply_steps<decltype(kind)::value>(sums, ring, step, next);
      });
      step = next;
    }
    const float made_up = two_to_the(sum_shortfall<T>(layout().encoding));
#pragma unroll
    for (float& sum : sums) sum *= made_up;
  }

 private:
  // All parts have the same encoding and group size.
  HOTOPS_DEVICE const SlabLayout& layout() const { return views_.of_part[0].layout; }
  HOTOPS_DEVICE int group_of(int step) const {
    return step * Layout::kDepth >> layout().group_shift;
  }

  HOTOPS_DEVICE Half half() const { return is_up_ ? tile_.halves[1] : tile_.halves[0]; }
  HOTOPS_DEVICE const WeightView& view() const { return views_.of_part[half().part]; }
  HOTOPS_DEVICE const char* planes() const {
    return view().slab(0, lesser(half().row + slab_ * kSlabRows, view().rows - 1));
  }
  HOTOPS_DEVICE char* table() const {
    return s_.stages + a_.policy.stages * a_.stage_bytes + group_index() * Layout::kWarpTableBytes;
  }

  HOTOPS_DEVICE void fill_table(int step) const {
    const int entry = lane_index() / 2, first_row = lane_index() % 2 * kFactorRows;
    const Encoding encoding = layout().encoding;
    uint4 packs[2];
    GroupFactors(planes(), view().layout, group_of(step) + entry, first_row).round_to<T>(packs);
    warp_barrier();
    store_factors(table() + entry * factor_bytes(encoding), encoding, first_row, packs);
    warp_barrier();
  }

  // The table begins with the first step's group.
  template <Encoding Kind, int Count>
  HOTOPS_DEVICE void multiply_steps(float (&sums)[Count], Ring<Layout::kMaxStages>& ring, int first,
                                    int end) const {
    const int shift = layout().group_shift;
    const char* factors = table() + own_factor_offset(Kind) - group_of(first) * factor_bytes(Kind);
    const char* boxes = s_.stages + (is_up_ ? a_.box_pitch : 0);
    const auto decode = [&](Fragments& to, int step) {
      const char* box = boxes + ring.stage * a_.stage_bytes;
      s_.full[ring.stage].wait(ring.parity);
#pragma unroll
      for (int segment = 0; segment < kSegments; ++segment) {
        decode_segment<T, Kind>(
            to + 2 * segment,
            [&](int line) {
              return load_line<code_bits(Kind), kSegments>(box, slab_, segment, line);
            },
            [&](int within) {
              const int column = step * Layout::kDepth +
                                 ((segment * kSegmentColumns + within) & -least_group(Kind));
              return load_factor<Kind>(factors + (column >> shift) * factor_bytes(Kind));
            });
      }
    };
    const auto take_step = [&](Fragments& own, Fragments& next, int step) {
      const int stage = ring.stage;
      const Operand tokens = Operand::at(s_.stages) + (stage * a_.stage_bytes + a_.tokens_at);
      pin(sums);
      pin(own);
      begin_products();
#pragma unroll
      for (int k = 0; k < 2 * kSegments; ++k) wgmma<T>(sums, own[k], tokens + 32 * k);
      commit_products();
      ring.advance(a_.policy.stages);
      if (step + 1 < end) decode(next, step + 1);
      await_products<0>();
      pin(sums);
      if (lane_index() == 0) s_.empty[stage].arrive();
    };
    Fragments even, odd;
    decode(even, first);
#pragma unroll 1
    for (int step = first; step < end; step += 2) {
      take_step(even, odd, step);
      if (step + 1 < end) take_step(odd, even, step + 1);
    }
  }

  const Arguments& a_;
  const Views& views_;
  const Tile& tile_;
  Storage& s_;
  bool is_up_;  // the warp's slab is in the second box
  int slab_;    // in its box
};

}  // namespace
}  // namespace split

void run_split(Call& call, const PackedProblem& packed, const ProductPolicy& policy) {
  using namespace split;
  LinearProblem p{packed.dense_shape(), packed.out,        packed.x,       packed.weights,
                  packed.biased,        packed.activation, packed.residual};
  p.settled = true;
  Arguments a = arguments_of(call, p, policy, packed.needs.bits);
  Views views;
  for (int i = 0; i < p.parts; ++i) {
    views.of_part[i] = packed.views[i];
    a.weights[i] = code_map(call, packed, packed.views[i], Layout::kDepth,
                            Layout::box_rows(policy.tile_rows, p.gated) / kSlabRows);
  }
  with_half_type(p.dtype, [&](auto element) {
    with_constant<16, 32, 64, 96, 128>(policy.tokens, [&](auto tokens) {
      using T = decltype(element);
      launch_clusters(call, multiply_splits<T, decltype(tokens)::value, PackedWeights<T>>, a.blocks,
                      policy.splits, policy, a, views);
    });
  });
}

}  // namespace hotops::gpu
