// Cuts a product with packed weights, dense or grouped, into tasks: some rows by some columns.
#include "ops/matmul/cpu.h"

#include "core/invariance.h"
#include "cpu/threads.h"
#include "ops/linear/cpu.h"
#include "ops/matmul/kernels.h"

namespace hotops::HOTOPS_ISA {
namespace {

static_assert(kBandRows <= kStripColumns);

constexpr int kMostBlockRows = 128;
constexpr int kLeastBlockRows = 32;
constexpr int kBlockBytes = 256 << 10;  // of prepared rows, which stay in L2 for all the slabs

// Rows of x that meet the same weights together.
struct Block {
  int expert;
  int64_t first_row;
  int rows;
};

template <class Segment>
class Multiplier {
 public:
  Multiplier(Call& call, const PackedProblem& p)
      : call_(call),
        p_(p),
        product_{p.dtype, p.columns(), p.depth, p.activation, p.out, p.x, p.residual},
        segments_(p.views[0].layout.segments) {}

  void run() {
    const std::vector<Block> blocks = cut_rows();
    if (blocks.empty()) return;
    const int64_t rows = blocks.back().first_row + blocks.back().rows;
    prepare_inputs(p_.gather != nullptr ? p_.x_rows : rows);

    // Where reading the weights is the cost, each task is one long stream of them.
    const auto block_count = static_cast<int64_t>(blocks.size());
    const int tasks_per_thread = rows > kTileTokens * block_count ? 16 : 1;
    const int64_t bands = ceil_div(p_.columns(), kBandRows);
    const int64_t parts =
        lesser(bands, ceil_div(call_.context().threads() * tasks_per_thread, block_count));
    const int64_t work = rows * p_.weight_rows * p_.depth / 2;
    Workers(call_, block_count * parts, work).run([&](int64_t task, int64_t /*worker*/) {
      const auto column = [&](int64_t part) {
        return lesser(ceil_div(bands * part, parts) * kBandRows, p_.columns());
      };
      multiply(blocks[task / parts], column(task % parts), column(task % parts + 1));
    });
  }

 private:
  std::vector<Block> cut_rows() const {
    const int64_t fitting = kBlockBytes / (segments_ * sizeof(Segment)) / kTileTokens * kTileTokens;
    const int64_t most = std::clamp<int64_t>(fitting, kLeastBlockRows, kMostBlockRows);
    std::vector<Block> blocks;
    int64_t row = 0;
    for (int expert = 0; expert < greater(p_.experts, 1); ++expert) {
      const int64_t size = p_.experts > 0 ? p_.expert_sizes.integer(expert) : p_.rows;
      if (size == 0) continue;
      const int64_t even = round_up(ceil_div(size, ceil_div(size, most)), kTileTokens);
      for (const int64_t end = row + size; row < end; row += blocks.back().rows) {
        blocks.push_back({expert, row, static_cast<int>(lesser(end - row, even))});
      }
    }
    return blocks;
  }

  void prepare_inputs(int64_t rows) {
    inputs_ = call_.scratch<Segment>(rows * segments_);
    const auto prepare = [&](auto type, int64_t row, int first) {
      float values[kPassSegments * kSegmentColumns];
      const int segments = lesser(segments_ - first, kPassSegments);
      const int64_t column = int64_t{first} * kSegmentColumns;
      std::fill_n(values + (segments - 1) * kSegmentColumns, kSegmentColumns, 0.F);
      widen(values, p_.x.at<decltype(type)>(row) + column,
            lesser(p_.depth - column, segments * kSegmentColumns));
      for (int s = 0; s < segments; ++s) order_by_quads(values + s * kSegmentColumns);
      prepare_row(inputs_ + row * segments_ + first, values, segments);
    };
    share_evenly(call_, rows, 4 * rows * p_.depth, [&](int64_t begin, int64_t end) {
      with_float_type(p_.dtype, [&](auto type) {
        for (int64_t row = begin; row < end; ++row) {
          for (int first = 0; first < segments_; first += kPassSegments) prepare(type, row, first);
        }
      });
    });
  }

  using StripSums = float[kMostBlockRows][kBandRows];

  void multiply(const Block& block, int64_t begin, int64_t end) const {
    const Segment* x[kMostBlockRows];
    for (int r = 0; r < block.rows; ++r) {
      const int64_t row = block.first_row + r;
      x[r] = inputs_ + (p_.gather != nullptr ? p_.gather[row] / p_.topk : row) * segments_;
    }
    StripSums sums, up_sums;
    for (int64_t column = begin; column < end; column += kBandRows) {
      const int64_t columns = lesser(end - column, kBandRows);
      sum_strip(sums, block, x, column, columns, column == begin);
      if (p_.gated) sum_strip(up_sums, block, x, p_.columns() + column, columns, column == begin);
      with_float_type(p_.dtype, [&](auto type) {
        const Strip<decltype(type)> strip(product_, p_.weights, column, columns);
        for (int r = 0; r < block.rows; ++r) strip.write(block.first_row + r, sums[r], up_sums[r]);
      });
    }
  }

  // A strip may begin and end anywhere in a slab, and in any of the stacked weights.
  void sum_strip(StripSums& to, const Block& block, const Segment* const* x, int64_t first_row,
                 int64_t count, bool is_first) const {
    for (int64_t done = 0; done < count;) {
      const int part = p_.part_of(first_row + done);
      const int64_t row = first_row + done - p_.weights.parts[part].first_row;
      const int64_t skipped = row % kSlabRows;
      int64_t taken = lesser(count - done, kBandRows - skipped);
      if (part + 1 < StackedWeights::kMaxParts) {
        taken = lesser(taken, p_.weights.parts[part + 1].first_row - first_row - done);
      }
      Pass pass{p_.views[part].layout, {}, static_cast<int>(ceil_div(skipped + taken, kSlabRows))};
      pass.invariant = invariant_;
      for (int slab = 0; slab < kBandSlabs; ++slab) {
        const int64_t index = row / kSlabRows + lesser(slab, pass.slab_count - 1);
        pass.slabs[slab] = p_.views[part].slab(block.expert, index * kSlabRows);
      }
      if (is_first || row == 0) BandPrefetch::start(pass);
      BandFloats sums[kMostBlockRows];
      std::fill_n(sums, block.rows, BandFloats{});
      for (; pass.first_segment < segments_; pass.first_segment += kPassSegments) {
        pass.segments = lesser(segments_ - pass.first_segment, kPassSegments);
        multiply_pass(sums, pass, x, block.rows);
      }
      for (int r = 0; r < block.rows; ++r) {
        memcpy(to[r] + done, reinterpret_cast<const float*>(&sums[r]) + skipped,
               taken * sizeof(float));
      }
      done += taken;
    }
  }

  Call& call_;
  const PackedProblem& p_;
  Product product_;
  int segments_;
  bool invariant_ = is_batch_invariant();
  Segment* inputs_ = nullptr;
};

void run_product(Call& call, const PackedProblem& p) {
  p.int8_activations ? Multiplier<Int8Segment>(call, p).run()
                     : Multiplier<FloatSegment>(call, p).run();
}

void run_embedding(Call& call, const EmbeddingProblem& p) {
  share_evenly(call, p.rows, 4 * p.rows * p.depth, [&](int64_t begin, int64_t end) {
    with_float_type(p.dtype, [&](auto type) {
      for (int64_t token = begin; token < end; ++token) {
        for (int s = 0; s < p.width; ++s) {
          float values[kSegmentColumns];
          p.read_segment(token, s, values);
          const int64_t first = int64_t{s} * kSegmentColumns;
          auto* to = p.out.at<decltype(type)>(token) + first;
          for_each_vector(lesser(p.depth - first, kSegmentColumns),
                          [&](int64_t i, auto count) { store(to + i, load(values + i), count); });
        }
      }
    });
  });
}

HOTOPS_PROVIDE(packed_product_kernel, CpuIsa::HOTOPS_ISA, run_product);
HOTOPS_PROVIDE(embedding_kernel, CpuIsa::HOTOPS_ISA, run_embedding);

}  // namespace
}  // namespace hotops::HOTOPS_ISA
