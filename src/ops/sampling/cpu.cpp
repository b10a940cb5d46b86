// A row is narrowed to a list of ranks by vector comparisons, the list is cut by selection, and
// the draw is among what is left. Nothing is sorted.
#include <functional>

#include "cpu/functions.h"
#include "cpu/threads.h"
#include "ops/sampling/kernels.h"

namespace hotops::HOTOPS_ISA {
namespace {

// Calls visit(token, logit), in order, for the logits above `floor`, which visit may raise.
template <class T, class Visit>
void for_each_above(const T* logits, int vocabulary, const float& floor, Visit visit) {
  for_each_vector(vocabulary, [&](int64_t i, auto count) {
    uint32_t lanes = bits_of(load(logits + i, count) > floor) & ((1U << count) - 1);
    for (; lanes != 0; lanes &= lanes - 1) {
      const int token = static_cast<int>(i) + __builtin_ctz(lanes);
      visit(token, to_float(logits[token]));
    }
  });
}

template <class T>
bool has_nan(const T* logits, int vocabulary) {
  uint32_t lanes = 0;
  for_each_vector(vocabulary, [&](int64_t i, auto count) {
    lanes |= ~bits_of(load(logits + i, count) >= -kInfinity) & ((1U << count) - 1);
  });
  return lanes != 0;
}

// One row's draw. Logits of -inf or NaN have no mass and cannot win, so they are never listed.
class Draw {
 public:
  // `ranks` has room for the vocabulary.
  Draw(float peak, float temperature, uint64_t* ranks)
      : peak_(peak), temperature_(temperature), ranks_(ranks) {}

  template <class T>
  void list_top_k(const T* logits, int vocabulary, int k) {
    float floor = -kInfinity;
    for_each_above(logits, vocabulary, floor, [&](int token, float logit) {
      ranks_[count_++] = rank_of(logit, token);
      if (count_ - k < greater(k, kLeastBatch)) return;
      keep_first(k);
      floor = value_of(ranks_[k - 1]);
    });
    if (count_ > k) keep_first(k);
  }

  // Lists every token of at least this mass, and perhaps a few more.
  template <class T>
  void list_from(const T* logits, int vocabulary, float mass) {
    const float floor = nextafterf(peak_ + temperature_ * (logf(mass) - kSlack), -kInfinity);
    for_each_above(logits, vocabulary, floor,
                   [&](int token, float logit) { ranks_[count_++] = rank_of(logit, token); });
  }

  template <class T>
  double mass_of(const T* logits, int vocabulary) const {
    double total = 0;
    for (int64_t first = 0; first < vocabulary; first += kSumLength) {
      Floats sums = {};
      for_each_vector(lesser(vocabulary - first, kSumLength), [&](int64_t i, auto count) {
        const Floats mass = exp((load(logits + first + i, count) - peak_) / temperature_);
        sums += lane_numbers() < static_cast<int>(count) ? max(Floats{}, mass) : Floats{};
      });
      total += sum_of(sums);
    }
    return total;
  }

  double listed_mass() const { return mass_between(0, count_); }

  // Keeps the tokens with less than `limit` of mass before them, and the first.
  void keep_mass(double limit) {
    int kept = 0;  // the ranks before it are kept, and precede all the others
    while (count_ - kept > 1) {
      const int middle = kept + (count_ - kept) / 2;
      std::nth_element(ranks_ + kept, ranks_ + middle, ranks_ + count_, std::greater<>());
      const double mass = mass_between(kept, middle);
      if (mass < limit) {
        limit -= mass;
        kept = middle;
      } else {
        count_ = middle;
      }
    }
  }

  // `first` is the token of the highest rank.
  int winner(int first, float min_p, const GumbelNoise& noise) const {
    uint64_t best = rank_of(noise(first), first);
    float bar = expf(value_of(best) - kSlack);
    for_each_mass(0, count_, [&](int i, Floats masses, int count) {
      for (int lane = 0; lane < count; ++lane) {
        const int token = token_of(ranks_[i + lane]);
        if (masses[lane] < min_p || masses[lane] < bar * noise.uniform(token)) continue;
        const float z = (value_of(ranks_[i + lane]) - peak_) / temperature_;
        best = greater(best, rank_of(z + noise(token), token));
        bar = expf(value_of(best) - kSlack);
      }
    });
    return token_of(best);
  }

 private:
  static constexpr int kLeastBatch = 64;   // of new ranks between two selections
  static constexpr int kSumLength = 1024;  // of a sum in float
  static constexpr float kSlack = 1e-3F;   // in z, so that no rounding makes a shortcut wrong

  void keep_first(int k) {
    std::nth_element(ranks_, ranks_ + k - 1, ranks_ + count_, std::greater<>());
    count_ = k;
  }

  // Calls visit(i, masses, count) for the listed tokens, a vector at a time.
  template <class Visit>
  void for_each_mass(int begin, int end, Visit visit) const {
    for (int i = begin; i < end; i += kLanes) {
      const int count = lesser(end - i, kLanes);
      float logits[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        logits[lane] = lane < count ? value_of(ranks_[i + lane]) : -kInfinity;
      }
      visit(i, max(Floats{}, exp((load(logits) - peak_) / temperature_)), count);
    }
  }

  double mass_between(int begin, int end) const {
    double total = 0;
    for_each_mass(begin, end, [&](int, Floats masses, int) { total += sum_of(masses); });
    return total;
  }

  float peak_;
  float temperature_;
  uint64_t* ranks_;
  int count_ = 0;
};

template <class T>
int sample_row(const SampleProblem& p, int64_t row, uint64_t* ranks) {
  const T* logits = p.logits_of<T>(row);
  const float peak = max_in(logits, p.vocabulary);
  if (p.peaks) p.store_peak(row, peak, has_nan(logits, p.vocabulary));
  if (peak == -kInfinity) return 0;
  const auto first = static_cast<int>(index_of(peak, logits, p.vocabulary));
  const float temperature = p.temperature(row);
  if (!(temperature > 0) || peak == kInfinity) return first;

  Draw draw(peak, temperature, ranks);
  const float top_p = p.top_p(row);
  const float min_p = p.min_p(row) > 0 ? lesser(p.min_p(row), 1.F) : 0;
  if (p.top_k(row) < p.vocabulary) {
    draw.list_top_k(logits, p.vocabulary, p.top_k(row));
    if (top_p < 1) draw.keep_mass(top_p * draw.listed_mass());
  } else if (top_p < 1) {
    // Tokens below this add up to less than what top-p drops.
    const double total = draw.mass_of(logits, p.vocabulary);
    const auto least = static_cast<float>((1 - greater(top_p, 0.F)) * total / p.vocabulary);
    draw.list_from(logits, p.vocabulary, greater(least, min_p));
    draw.keep_mass(top_p * total);
  } else {
    draw.list_from(logits, p.vocabulary, min_p);
  }
  return draw.winner(first, min_p, p.noise(row));
}

void run(Call& call, const SampleProblem& p) {
  const Workers workers(call, p.rows, p.rows * p.vocabulary);
  auto* const ranks = call.scratch<uint64_t>(workers.count() * p.vocabulary);
  workers.run([&](int64_t row, int64_t worker) {
    with_float_type(p.dtype, [&](auto type) {
      p.id(row) = sample_row<decltype(type)>(p, row, ranks + worker * p.vocabulary);
    });
  });
  for (int64_t s = 0; p.counts && s < p.rows / p.width; ++s) p.count_accepted(s);
}

HOTOPS_PROVIDE(sample_kernel, CpuIsa::HOTOPS_ISA, run);

}  // namespace
}  // namespace hotops::HOTOPS_ISA
