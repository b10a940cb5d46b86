// Products for decode: each thread reads its share of the weights once, where they lie.
#include "cpu/threads.h"
#include "ops/linear/cpu.h"

namespace hotops::HOTOPS_ISA {
namespace {

// Wider vectors reach the end of what was fetched sooner.
constexpr int kPrefetchBytes = 128 * kLanes;

// A tile takes one weight row from each of four distant runs. The hardware's prefetcher follows
// four long streams twice as fast as it does four neighbouring rows.
template <class T>
void multiply_columns(const Product& p, const RowGroup& group, int64_t begin, int64_t end) {
  const auto rows = static_cast<int>(group.rows);
  const T* inputs[kFewRows];
  for (int r = 0; r < rows; ++r) inputs[r] = p.input<T>(group.first_row + r);

  // Only a weight row's first tile waits for memory, so the others fetch all of the next row.
  const int64_t lead = rows > kDotRows ? p.depth : kPrefetchBytes / int64_t{sizeof(T)};

  // If gated, the last two streams are the up rows of the first two.
  const int runs = p.gated() ? kDotColumns / 2 : kDotColumns;
  const int64_t run_length = ceil_div(end - begin, runs);
  for (int64_t first = begin; first < begin + run_length; first += kStripColumns) {
    const int64_t length = lesser(begin + run_length - first, kStripColumns);
    float sums[kFewRows][kDotColumns][kStripColumns];
    for (int64_t i = 0; i < length; ++i) {
      const T* weights[kDotColumns];
      const T* ahead[kDotColumns];
      HOTOPS_UNROLLED
      for (int c = 0; c < kDotColumns; ++c) {
        const int64_t column = lesser(first + i + (c < runs ? c : c - runs) * run_length, end - 1);
        weights[c] = group.weights.row<T>(c < runs ? column : p.columns + column);
        ahead[c] = weights[c] + lead;
      }
      for_each_row_tile(0, rows, [&](int row, auto count) {
        dot_tile<count>(inputs + row, weights, ahead, p.depth, [&](int r, Floats totals) {
          HOTOPS_UNROLLED
          for (int c = 0; c < kDotColumns; ++c) sums[row + r][c][i] = totals[c];
        });
      });
    }
    for (int64_t c = 0, column = first; c < runs && column < end; ++c, column += run_length) {
      const Strip<T> strip(p, group.weights, column, lesser(end - column, length));
      for (int r = 0; r < rows; ++r) {
        strip.write(group.first_row + r, sums[r][c], p.gated() ? sums[r][c + runs] : nullptr);
      }
    }
  }
}

}  // namespace

void multiply_few_rows(Call& call, const Product& p, const std::vector<RowGroup>& groups) {
  const auto group_count = static_cast<int64_t>(groups.size());
  const int64_t units = ceil_div(p.columns, kLanes);  // of columns, in each group
  const int64_t work = group_count * p.weight_rows() * p.depth;
  share_evenly(call, group_count * units, work, [&](int64_t begin, int64_t end) {
    for (int64_t g = begin / units; g * units < end; ++g) {
      with_float_type(p.dtype, [&](auto type) {
        multiply_columns<decltype(type)>(p, groups[g], greater(begin - g * units, 0) * kLanes,
                                         lesser((end - g * units) * kLanes, p.columns));
      });
    }
  });
}

}  // namespace hotops::HOTOPS_ISA
