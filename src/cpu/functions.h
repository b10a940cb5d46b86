// Elementary functions of vectors, good to 1e-6 (the far tail of erfc to 1e-5). NaN gives NaN.
#pragma once

#include "cpu/simd.h"

namespace hotops::HOTOPS_ISA {

// Coefficients go from the highest power down.
template <class... Rest>
HOTOPS_INLINE Floats polynomial(Floats x, float highest, Rest... rest) {
  Floats sum = broadcast(highest);
  ((sum = sum * x + rest), ...);
  return sum;
}

// 2^n * exp(r), with n the integer nearest to x / ln 2. The ends of n's range give 0 and infinity.
HOTOPS_INLINE Floats exp(Floats x) {
  constexpr float kShift = 0x1.8p23F + 127;  // leaves n, as an exponent, in a float's lowest bits
  constexpr float kLn2High = 0x1.62ep-1F;    // so short that n times it is exact
  constexpr float kLn2Low = 0.6931471805599453 - kLn2High;
  x = min(max(x, broadcast(-88)), broadcast(89));
  const Floats shifted = x * kLog2E + kShift;
  const Floats n = shifted - kShift;
  const Floats r = x - n * kLn2High - n * kLn2Low;
  return bit_cast<Floats>(bit_cast<Words>(shifted) << 23) *
         polynomial(r, 1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 0.5F, 1.F, 1.F);
}

HOTOPS_INLINE Floats sigmoid(Floats x) { return 1.F / (1.F + exp(-x)); }
HOTOPS_INLINE Floats silu(Floats x) { return x / (1.F + exp(-x)); }

HOTOPS_INLINE Floats tanh(Floats x) {
  // The closed form cancels near zero, where the series is short.
  const Floats series = x * polynomial(x * x, 62.F / 2835, -17.F / 315, 2.F / 15, -1.F / 3, 1.F);
  return abs(x) < 0.3F ? series : 1.F - 2.F / (1.F + exp(x + x));
}

HOTOPS_INLINE Floats erfc(Floats x) {
  // A least-squares fit of log(erfc(|x|) / t) + x^2, for |x| up to 10.
  const Floats t = 1.F / (1.F + 0.5F * abs(x));
  const Floats fit =
      polynomial(t, 0.0800564443F, -0.562047996F, 1.48908688F, -1.79754856F, 0.8628827F,
                 -0.240359338F, 0.440265723F, 0.992849649F, -1.26518567F);
  const Floats tail = t * exp(fit - x * x);
  return x < 0.F ? 2.F - tail : tail;
}

// f(gate) * up, with f's result rounded to T.
template <class T>
HOTOPS_INLINE Floats activate_and_multiply(Activation activation, Floats gate, Floats up) {
  if (activation == Activation::gelu) {
    return rounded<T>(0.5F * gate * erfc(-0.7071067811865476F * gate)) * up;
  }
  // (1 + tanh(y)) / 2 is sigmoid(2y).
  const Floats logit = activation == Activation::silu
                           ? gate
                           : 1.5957691216057308F * (gate + 0.044715F * gate * gate * gate);
  return rounded<T>(gate / (1.F + exp(-logit))) * up;
}

}  // namespace hotops::HOTOPS_ISA
