// Products for decode: each thread streams one contiguous share of the weights, once, unpacked.
#include "cpu/threads.h"
#include "ops/linear/cpu.h"

namespace hotops::HOTOPS_ISA {
namespace {

template <class T>
void multiply_columns(const Product& p, const RowGroup& group, int64_t begin, int64_t end) {
  const auto rows = static_cast<int>(group.rows);
  const T* inputs[kFewRows];
  for (int r = 0; r < rows; ++r) inputs[r] = p.input<T>(group.first_row + r);

  for (int64_t column = begin; column < end; column += Strip<T>::most_columns(p)) {
    const Strip<T> strip(p, group.weights, column, end);
    float sums[kFewRows][kStripRows];
    for (int i = 0; i < strip.size(); i += kDotColumns) {
      const T* const* weights = strip.rows() + i;
      for_each_row_tile(0, rows, [&](int r, auto count) {
        dot_tile<count>(&sums[r][i], kStripRows, inputs + r, weights, weights + kDotColumns,
                        p.depth);
      });
    }
    for (int r = 0; r < rows; ++r) strip.finish(group.first_row + r, sums[r]);
  }
}

}  // namespace

void multiply_few_rows(Call& call, const Product& p, const std::vector<RowGroup>& groups) {
  const auto group_count = static_cast<int64_t>(groups.size());
  const int64_t runs = ceil_div(p.columns, kLanes);  // of columns, in each group
  const int64_t work = group_count * p.weight_rows() * p.depth;
  share_evenly(call, group_count * runs, work, [&](int64_t begin, int64_t end) {
    for (int64_t g = begin / runs; g * runs < end; ++g) {
      with_float_type(p.dtype, [&](auto type) {
        multiply_columns<decltype(type)>(p, groups[g], greater(begin - g * runs, 0) * kLanes,
                                         lesser((end - g * runs) * kLanes, p.columns));
      });
    }
  });
}

}  // namespace hotops::HOTOPS_ISA
