// Matrix products on the CPU, for dense layers and for experts.
#pragma once

#include <vector>

#include "cpu/functions.h"
#include "cpu/tiles.h"
#include "ops/linear/kernels.h"

namespace hotops::HOTOPS_ISA {

// Rows of x that meet the same weights.
struct RowGroup {
  int64_t first_row = 0;
  int64_t rows = 0;
  StackedWeights weights;
};

// out = x weights^T + bias, then the activation or the residual, as in LinearProblem.
struct Product {
  DType dtype = DType::float32;
  int64_t columns = 0;
  int64_t depth = 0;
  Activation activation = Activation::none;
  View<1> out, x, residual;
  const int32_t* gather = nullptr;  // if given, row r of the input is x[gather[r] / topk]
  int topk = 1;

  bool gated() const { return activation != Activation::none; }
  int64_t weight_rows() const { return gated() ? 2 * columns : columns; }

  template <class T>
  const T* input(int64_t row) const {
    return x.at<T>(gather != nullptr ? gather[row] / topk : row);
  }
};

constexpr int kFewRows = 24;

// Such a product is bound by reading its weights, or over a quarter of its panels would be padding.
inline bool are_few(int64_t rows) {
  return rows <= kFewRows && 4 * rows <= 3 * round_up(rows, kPanelWidth);
}

// Gives each group to one of the next two.
void multiply_rows(Call& call, const Product& product, const std::vector<RowGroup>& groups);

// The first takes groups of 1 to kFewRows rows, the second any others.
void multiply_few_rows(Call& call, const Product& product, const std::vector<RowGroup>& groups);
void multiply_many_rows(Call& call, const Product& product, const std::vector<RowGroup>& groups);

constexpr int kStripColumns = 96;  // whole tiles of either kind, and whole vectors even if halved

// At most kStripColumns columns of the result, and how sums become their values.
template <class T>
class Strip {
 public:
  Strip(const Product& p, const StackedWeights& weights, int64_t first_column, int64_t columns)
      : p_(p),
        first_column_(first_column),
        columns_(columns),
        biased_(weights.parts[0].bias != nullptr) {
    for (int64_t i = 0; biased_ && i < columns; ++i) {
      bias_[i] = weights.bias<T>(first_column + i);
      if (p.gated()) up_bias_[i] = weights.bias<T>(p.columns + first_column + i);
    }
  }

  // `up_sums` are those of the second half of the weight rows, if the product is gated.
  void write(int64_t row, const float* sums, const float* up_sums) const {
    if (p_.out.dtype == DType::float32) return write_as<float>(row, sums, up_sums);
    write_as<T>(row, sums, up_sums);
  }

 private:
  template <class Result>
  void write_as(int64_t row, const float* sums, const float* up_sums) const {
    Result* out = p_.out.template at<Result>(row) + first_column_;
    const T* residual = p_.residual ? p_.residual.template at<T>(row) + first_column_ : nullptr;
    for_each_vector(columns_, [&](int64_t i, auto count) {
      const auto projected = [&](const float* from, const float* bias) {
        const Floats sum = load(from + i, count);
        return biased_ ? sum + load(bias + i, count) : sum;
      };
      Floats y = projected(sums, bias_);
      if (p_.gated()) {
        const Floats up = projected(up_sums, up_bias_);
        y = activate_and_multiply<T>(p_.activation, rounded<T>(y), rounded<T>(up));
      } else if (residual != nullptr) {
        y = rounded<T>(y) + load(residual + i, count);
      }
      store(out + i, y, count);
    });
  }

  const Product& p_;
  int64_t first_column_;
  int64_t columns_;
  bool biased_;
  float bias_[kStripColumns];
  float up_bias_[kStripColumns];
};

}  // namespace hotops::HOTOPS_ISA
