// What follows an expert's two products, where that is more than SwiGLU without biases.
#pragma once

#include "core/view.h"

namespace hotops {

// All activations have one form, g * sigmoid(g * (linear + cubic * g^2)) * (u + shift), with g and
// u clamped first. So a kernel needs no branch for each.
struct Gating {
  float linear = 1;
  float cubic = 0;
  float shift = 0;
  float limit = kInfinity;

  // For floats, or vectors of them. NaN fails each comparison, and so stays NaN.
  template <class Float, class Sigmoid>
  HOTOPS_INLINE Float of(Float gate, Float up, Sigmoid sigmoid_of) const {
    const Float most = Float{} + limit;
    gate = gate > most ? most : gate;
    up = up > most ? most : up;
    up = up < -most ? -most : up;
    return gate * sigmoid_of(gate * (linear + cubic * gate * gate)) * (up + shift);
  }

  HOTOPS_INLINE float operator()(float gate, float up) const {
    return of(gate, up, ScalarSigmoid{});
  }

 private:
  struct ScalarSigmoid {
    HOTOPS_INLINE float operator()(float x) const { return sigmoid(x); }
  };
};

struct ExpertEpilogue {
  bool is_plain = true;  // then the kernels apply SwiGLU themselves, and read nothing else here
  bool interleaved = false;
  Gating gating;
  View<1> gate_up_bias, down_bias;  // [experts], then dense; each optional

  template <class T>
  HOTOPS_INLINE float gated(int expert, int64_t column, int64_t width, float gate, float up) const {
    if (gate_up_bias) {
      const T* bias = gate_up_bias.at<T>(expert) + (interleaved ? 2 * column : column);
      gate += to_float(bias[0]);
      up += to_float(bias[interleaved ? 1 : width]);
    }
    return gating(gate, up);
  }

  template <class T>
  HOTOPS_INLINE float bias_of(int expert, int64_t column) const {
    return down_bias ? to_float(down_bias.at<T>(expert)[column]) : 0;
  }
};

}  // namespace hotops
