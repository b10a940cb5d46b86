// One token through paged attention and a mixture of experts, on the CPU, with inputs whose results
// are known. For a GPU, pass device pointers, Device::cuda() and the stream.

#include <hotops/hotops.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <exception>
#include <type_traits>
#include <vector>

namespace {

constexpr int64_t kHeads = 4;
constexpr int64_t kKvHeads = 2;
constexpr int64_t kHeadSize = 32;
constexpr int64_t kHidden = kHeads * kHeadSize;

// hotops allocates nothing: a Tensor is a view of the caller's memory.
template <class T>
hotops::Tensor view(std::vector<T>& values, std::initializer_list<int64_t> sizes) {
  const auto dtype = std::is_same_v<T, float> ? hotops::DType::float32 : hotops::DType::int32;
  return hotops::Tensor::dense(values.data(), dtype, hotops::Device::cpu(), sizes);
}

// Caches the values 1, 2 and 6 under equal keys, so that any query gets their mean.
std::vector<float> attend(hotops::Context& context) {
  constexpr int64_t kPages = 4;
  constexpr int64_t kPageSize = 2;
  constexpr int64_t kTokens = 3;
  constexpr int64_t kRow = kKvHeads * kHeadSize;
  std::vector<float> key_pages(kPages * kPageSize * kRow);
  std::vector<float> value_pages(key_pages.size());
  const hotops::KvCache cache{view(key_pages, {kPages, kPageSize, kKvHeads, kHeadSize}),
                              view(value_pages, {kPages, kPageSize, kKvHeads, kHeadSize})};

  std::vector<float> keys(kTokens * kRow, 0.5F);
  std::vector<float> values;
  for (const float value : {1.0F, 2.0F, 6.0F}) values.insert(values.end(), kRow, value);
  std::vector<int32_t> slots{6, 7, 2};  // page 3, then page 1
  hotops::reshape_and_cache(context, view(keys, {kTokens, kKvHeads, kHeadSize}),
                            view(values, {kTokens, kKvHeads, kHeadSize}), cache,
                            view(slots, {kTokens}));

  std::vector<float> query(kHidden, 1);
  std::vector<int32_t> pages{3, 1};
  std::vector<int32_t> lengths{kTokens};
  std::vector<float> out(kHidden);
  hotops::paged_attention(context, view(out, {1, kHeads, kHeadSize}),
                          view(query, {1, kHeads, kHeadSize}), cache,
                          {view(pages, {1, 2}), view(lengths, {1})});
  return out;
}

// Expert e gives e * silu(m) * m for the mean m of x. The router picks 1 and 3, half and half.
std::vector<float> mix_experts(hotops::Context& context, std::vector<float> x) {
  constexpr int64_t kExperts = 4;
  constexpr int64_t kWidth = 16;
  constexpr int64_t kTopK = 2;
  std::vector<float> w13(kExperts * 2 * kWidth * kHidden, 1.0F / kHidden);
  std::vector<float> w2;
  for (int expert = 0; expert < kExperts; ++expert) {
    w2.insert(w2.end(), kHidden * kWidth, static_cast<float>(expert) / kWidth);
  }
  const hotops::Experts experts{view(w13, {kExperts, 2 * kWidth, kHidden}),
                                view(w2, {kExperts, kHidden, kWidth})};

  std::vector<float> router_logits{0, 5, 0, 5};
  std::vector<float> out(kHidden);
  hotops::fused_moe(context, view(out, {1, kHidden}), view(x, {1, kHidden}),
                    view(router_logits, {1, kExperts}), experts, kTopK);
  return out;
}

bool check(const char* name, const std::vector<float>& results, float expected) {
  std::printf("%s: %g, expected %g\n", name, results[0], expected);
  return std::all_of(results.begin(), results.end(),
                     [&](float result) { return std::abs(result / expected - 1) < 1e-5F; });
}

}  // namespace

int main() try {
  // Scratch memory. An op that needs more throws, and says how much.
  std::vector<char> buffer(1 << 20);
  hotops::Workspace workspace(buffer.data(), buffer.size());

  const std::vector<float> attended = attend(workspace);
  const std::vector<float> mixed = mix_experts(workspace, attended);
  const float silu_of_3 = 3 / (1 + std::exp(-3.0F));
  return check("attention", attended, 3) && check("experts", mixed, 2 * silu_of_3 * 3) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
