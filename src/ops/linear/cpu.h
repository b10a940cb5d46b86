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
  Rows out, x, residual;
  const int32_t* gather = nullptr;  // if given, row r of the input is x[gather[r] / topk]
  int topk = 1;

  bool gated() const { return activation != Activation::none; }
  int64_t weight_rows() const { return gated() ? 2 * columns : columns; }

  template <class T>
  const T* input(int64_t row) const {
    return x.at<T>(gather != nullptr ? gather[row] / topk : row);
  }
};

// Up to here a product is bound by reading its weights, and a panel would be mostly padding.
constexpr int kFewRows = kPanelWidth * 3 / 4;

// The first takes groups of 1 to kFewRows rows, the second larger ones.
void multiply_few_rows(Call& call, const Product& product, const std::vector<RowGroup>& groups);
void multiply_many_rows(Call& call, const Product& product, const std::vector<RowGroup>& groups);

constexpr int kStripRows = 96;  // whole tiles of either kind, and whole vectors even if halved

// A run of the result's columns, and the weight rows that give them: if gated, gates and then ups.
template <class T>
class Strip {
 public:
  static int most_columns(const Product& p) { return p.gated() ? kStripRows / 2 : kStripRows; }

  Strip(const Product& p, const StackedWeights& weights, int64_t first_column, int64_t end_column)
      : p_(p),
        first_column_(first_column),
        columns_(static_cast<int>(lesser(end_column - first_column, most_columns(p)))),
        biased_(weights.parts[0].bias != nullptr) {
    const auto weight_row = [&](int i) {
      if (i >= size()) return lesser(first_column + columns_ + i - size(), p.columns - 1);
      return first_column + (i < columns_ ? i : i - columns_ + p.columns);
    };
    for (int i = 0; i < size() + kSpareRows; ++i) rows_[i] = weights.row<T>(weight_row(i));
    for (int i = 0; biased_ && i < size(); ++i) bias_[i] = weights.bias<T>(weight_row(i));
  }

  int size() const { return p_.gated() ? 2 * columns_ : columns_; }

  // Past size() come the next strip's rows, to fill the last tile and to prefetch.
  const T* const* rows() const { return rows_; }

  // Writes one row of the result, given its product with each weight row.
  void finish(int64_t row, const float* sums) const {
    T* out = p_.out.template at<T>(row) + first_column_;
    const T* residual = p_.residual ? p_.residual.template at<T>(row) + first_column_ : nullptr;
    for_each_vector(columns_, [&](int64_t i, auto count) {
      const auto projected = [&](int64_t at) {
        const Floats sum = load(sums + at, count);
        return biased_ ? sum + load(bias_ + at, count) : sum;
      };
      Floats y = projected(i);
      if (p_.gated()) {
        y = activate_and_multiply<T>(p_.activation, rounded<T>(y),
                                     rounded<T>(projected(columns_ + i)));
      } else if (residual != nullptr) {
        y = rounded<T>(y) + load(residual + i, count);
      }
      store(out + i, y, count);
    });
  }

 private:
  static constexpr int kSpareRows = 2 * kTileRows;

  const Product& p_;
  int64_t first_column_;
  int columns_;
  bool biased_;
  const T* rows_[kStripRows + kSpareRows];
  float bias_[kStripRows];
};

}  // namespace hotops::HOTOPS_ISA
