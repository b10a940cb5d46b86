#include "core/invariance.h"
#include "ops/attention/kernels.h"
#include "ops/attention/method.h"
#include "ops/cache/kernels.h"

namespace hotops {

Kernel<DecodeProblem, AttentionPolicy> decode_attention_kernel("decode_attention");
Kernel<PrefillProblem, AttentionPolicy> prefill_attention_kernel("prefill_attention");
Kernel<BlasAttentionProblem, BlasAttentionPolicy> blas_attention_kernel("blas_attention");

namespace {

// Keeps a position plus a window within an int.
constexpr int64_t kMaxKeys = (1 << 30) - 1;

int window(int64_t keys) { return keys < 0 || keys >= kMaxKeys ? -1 : static_cast<int>(keys); }

template <class Problem>
Problem checked(Call& call, const Tensor& out, const Tensor& query, const KvCache& cache,
                const PagedSequences& sequences, const AttentionOptions& options) {
  const Argument queries = call.argument("query", query);
  queries.floating().shape({kAnySize, kAnySize, kAnySize}).dense();
  const int64_t heads = query.size(1);
  const int64_t head_size = query.size(2);
  const int most = options.value_size == 0 ? kMaxHeadSize : kMaxKeySize;
  if (head_size < 1 || head_size > most) {
    queries.refuse(text("head size ", head_size), text("1 to ", most));
  }
  const int64_t widest = lesser(head_size, kMaxHeadSize);
  call.require(options.value_size >= 0 && options.value_size <= widest, "value_size is ",
               options.value_size, ", needs 0 to ", widest);
  const Tensor result = query.slice(2, 0, options.value_size == 0 ? head_size : options.value_size);
  check_cache(call, cache, query);
  const int64_t kv_heads = cache.keys.size(2);
  if (kv_heads == 0 || heads % kv_heads != 0) {
    queries.refuse(text(heads, " heads"), text("a multiple of key_cache's ", kv_heads));
  }
  const Tensor& tables = sequences.block_tables;
  const int64_t count = std::is_same_v<Problem, DecodeProblem> ? query.size(0) : kAnySize;
  call.argument("seq_lens", sequences.seq_lens).integer().shape({count});
  call.argument("block_tables", tables).integer().shape({sequences.seq_lens.size(0), kAnySize});
  call.optional("alibi_slopes", options.alibi_slopes).floating().shape({heads});
  call.optional("sinks", options.sinks).floating().shape({heads});
  call.optional("gate", options.gate).like(result).dense();
  call.argument("out", out).like(result).dense().writable({"query", "gate"});
  call.optional("lse", options.lse).dtype(DType::float32).shape({heads, query.size(0)}).writable();
  call.require(options.softcap >= 0, "softcap is ", options.softcap, ", needs at least 0");

  Problem problem;
  problem.dtype = query.dtype;
  problem.sequences = tables.size(0);
  problem.tokens = query.size(0);
  problem.query_heads = static_cast<int>(heads);
  problem.kv_heads = static_cast<int>(kv_heads);
  problem.head_size = static_cast<int>(head_size);
  problem.block_size = static_cast<int>(lesser(cache.keys.size(1), kMaxKeys));
  problem.aligned = in_whole_packs(out, query, cache.keys, cache.values, options.gate);
  problem.fp8_cache = is_fp8(cache.keys);
  problem.values_are_keys =
      cache.values.data == cache.keys.data && cache.values.strides == cache.keys.strides;
  problem.value_size = static_cast<int>(result.size(2));
  problem.out = out;
  problem.query = query;
  problem.gate = options.gate;
  problem.lse = options.lse;
  problem.key_cache = cache.keys;
  problem.value_cache = cache.values;
  problem.blocks = cache.keys.size(0);
  problem.block_tables = tables;
  problem.table_keys = static_cast<int>(lesser(tables.size(1) * cache.keys.size(1), kMaxKeys));
  problem.seq_lens = sequences.seq_lens;
  problem.scale = options.scale.value_or(1 / std::sqrt(static_cast<float>(head_size)));
  problem.scale *= cache.key_scale;
  problem.value_scale = cache.value_scale;
  problem.softcap = options.softcap;
  problem.window_left = window(options.window_left);
  problem.most_keys = problem.table_keys;
  problem.alibi_slopes = options.alibi_slopes;
  problem.sinks = options.sinks;
  return problem;
}

// Only the pages that some query sees are checked: engines free those behind a window.
template <class Problem>
void check_pages(Call& call, const Problem& problem, const PagedSequences& sequences,
                 const Tensor& cu_seqlens = {}) {
  const View<1> lengths = call.readable(sequences.seq_lens);
  const View<2> tables = call.readable(sequences.block_tables);
  const View<1> offsets = call.readable(cu_seqlens);
  for (int64_t s = 0; lengths && s < problem.sequences; ++s) {
    const int64_t length = lengths.integer(s);
    const int64_t queries = offsets ? offsets.integer(s + 1) - offsets.integer(s) : 1;
    call.require(queries <= problem.max_queries, "max_seqlen_q is ", problem.max_queries,
                 ", needs at least ", queries);
    call.require(problem.max_keys == 0 || length <= problem.max_keys, "max_seqlen_k is ",
                 problem.max_keys, ", needs 0 or at least ", length);
    call.require_index("seq_lens", length, 0, int64_t{problem.table_keys} + 1);
    const int64_t first =
        problem.window_left < 0 ? 0 : greater(length - queries - problem.window_left, 0);
    const int64_t pages = queries > 0 ? ceil_div(length, problem.block_size) : 0;
    for (int64_t page = first / problem.block_size; page < pages; ++page) {
      const int64_t block = tables.integer(s, page);
      if (block < 0 || block >= problem.blocks)
        call.require_index("block_tables", block, 0, problem.blocks);
    }
  }
}

// On the CPU. Each query of a causal prefill becomes a sequence that ends with it.
void run_as_decode(Call& call, const PrefillProblem& prefill) {
  const auto skip = [](View<2>& view, int axis, int64_t count) {
    if (view) view.data = view.at<char>() + count * view.stride[axis] * size_of(view.dtype);
  };
  for (int64_t s = 0; s < prefill.sequences; ++s) {
    const int64_t first = prefill.cu_seqlens.integer(s);
    DecodeProblem p{{prefill}, prefill};
    p.sequences = p.tokens = prefill.cu_seqlens.integer(s + 1) - first;
    p.cu_seqlens = {};
    p.max_queries = 1;
    p.seq_lens = call.scratch(DType::int64, {p.tokens});
    for (int64_t i = 0; i < p.tokens; ++i)
      *p.seq_lens.at<int64_t>(i) = greater(prefill.seq_lens.integer(s) - (p.tokens - 1 - i), 0);
    for (View<2>* rows : {&p.out, &p.query, &p.gate}) skip(*rows, 0, first);
    skip(p.lse, 1, first);
    skip(p.block_tables, 0, s);
    p.block_tables.stride[0] = 0;
    if (p.tokens > 0) decode_attention_kernel.run(call, p);
  }
}

// A table from a release that had no such choice shows its own by the kernel that it has tuned.
bool goes_to_decode_kernel(const Call& call, const AttentionShape& shape) {
  if (!call.on_gpu()) return false;
  const RaggedMethodShape ragged{shape};
  auto methods = candidates(call.hardware(), ragged);
  if (methods.size() == 1) return false;
  if (methods[0].kind == RaggedMethod::decode && !call.winners().empty() &&
      call.winners().count("prefill_attention " + shape.describe()) > 0) {
    std::swap(methods[0], methods[1]);
  }
  return select_among(call, "ragged_method", ragged, methods).kind == RaggedMethod::decode;
}

// The BLAS is given every key up to the caller's bound. Its kernels count a step's packs in ints.
void run_prefill(Call& call, const PrefillProblem& problem) {
  if (!call.on_gpu() && is_batch_invariant() && problem.window_right == 0)
    return run_as_decode(call, problem);
  AttentionShape shape = problem;
  shape.most_keys = lesser(shape.most_keys, problem.max_keys);
  // On any tier, only the BLAS takes heads that are too wide for hotops' tensor-core kernels.
  const bool suits_blas = may_use_batched_blas(call, shape.dtype, !suits_tensor_cores(shape)) &&
                          shape.most_keys > 0 && !shape.has_narrow_values() && shape.aligned &&
                          shape.query_heads <= 1024 && shape.tokens <= kMaxKeys;
  if (suits_blas &&
      select_method(call, "prefill_method", PrefillMethodShape{shape}) == BlasMethod::blas) {
    return blas_attention_kernel.run(call, {{shape}, problem});
  }
  if (goes_to_decode_kernel(call, problem))
    return decode_attention_kernel.run(call, {{problem}, problem});
  prefill_attention_kernel.run(call, problem);
}

}  // namespace

void paged_attention(Context& context, const Tensor& out, const Tensor& query, const KvCache& cache,
                     const PagedSequences& sequences, const AttentionOptions& options) {
  Call call("paged_attention", context, query.device);
  auto problem = checked<DecodeProblem>(call, out, query, cache, sequences, options);
  check_pages(call, problem, sequences);
  if (problem.window_left >= 0)
    problem.most_keys = lesser(problem.most_keys, problem.window_left + 1);
  problem.settled = call.is_settled({sequences.seq_lens, sequences.block_tables});
  if (query.elements() == 0) return;
  // Only the prefill kernels are fast enough to serve both phases.
  if (call.on_gpu() && call.hardware().batch_invariant)
    return prefill_attention_kernel.run(call, {{problem}, problem});
  decode_attention_kernel.run(call, problem);
}

void flash_attn_with_block_tables(Context& context, const Tensor& out, const Tensor& query,
                                  const KvCache& cache, const PagedSequences& sequences,
                                  const PackedQueries& queries, const AttentionOptions& options) {
  Call call("flash_attn_with_block_tables", context, query.device);
  auto problem = checked<PrefillProblem>(call, out, query, cache, sequences, options);
  call.argument("cu_seqlens_q", queries.cu_seqlens).integer().shape({problem.sequences + 1});
  call.require(queries.max_seqlen >= 0, "max_seqlen_q is ", queries.max_seqlen,
               ", needs at least 0");
  call.require(queries.max_seqlen_k >= 0, "max_seqlen_k is ", queries.max_seqlen_k,
               ", needs at least 0");
  call.require(!queries.causal || queries.window_right <= 0, "window_right is ",
               queries.window_right, ", needs 0 or -1 with causal");
  call.require_offsets("cu_seqlens_q", queries.cu_seqlens, problem.tokens);
  problem.cu_seqlens = queries.cu_seqlens;
  problem.max_queries =
      static_cast<int>(lesser(queries.max_seqlen, lesser(problem.tokens, kMaxKeys)));
  problem.max_keys = static_cast<int>(lesser(queries.max_seqlen_k, kMaxKeys));
  problem.window_right = queries.causal ? 0 : window(queries.window_right);
  check_pages(call, problem, sequences, queries.cu_seqlens);
  problem.settled =
      call.is_settled({sequences.seq_lens, sequences.block_tables, queries.cu_seqlens});
  problem.max_queries = greater(problem.max_queries, 1);
  if (query.elements() > 0 && problem.sequences > 0) run_prefill(call, problem);
}

}  // namespace hotops
