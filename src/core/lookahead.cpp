#include "core/lookahead.h"

#include "core/backend.h"

namespace hotops {
namespace {

struct Offer {
  GraphEnd kernel;
  int parameters = 0;
  int64_t pieces_left = 0;
  int ranges = 0;
  Lookahead lookahead;
};
thread_local Offer latest;

std::optional<GraphEnd> graph_end(const Call& call) {
  if (!call.on_gpu() || call.plans_only() || !call.hardware().dependent_launch) return {};
  return gpu_backend().graph_end(call.context().stream(call.device()));
}

}  // namespace

void offer_lookahead(const Call& call, int parameters, int64_t blocks, int bytes) {
  latest = {};
  const std::optional<GraphEnd> end = blocks > 0 ? graph_end(call) : std::nullopt;
  if (!end || end->node == nullptr) return;
  latest.kernel = *end;
  latest.parameters = parameters;
  latest.pieces_left = bytes / Lookahead::kPieceBytes;
  latest.lookahead.blocks = static_cast<int>(lesser(blocks, call.hardware().sms));
}

void claim_lookahead(const Call& call, const std::vector<Tensor>& weights) {
  if (latest.pieces_left == 0 || latest.ranges == Lookahead::kRanges) return;
  if (const auto end = graph_end(call); !end || end->capture != latest.kernel.capture) {
    latest = {};
    return;
  }
  // From each weight's end, since a product asks for the first rows early by itself.
  for (const Tensor& weight : weights) {
    const ByteRange range(weight);
    const uintptr_t end = range.end - range.end % kPackBytes;
    const auto whole = static_cast<int64_t>(greater(end, range.begin) - range.begin);
    const int64_t pieces = lesser(whole / Lookahead::kPieceBytes, latest.pieces_left);
    if (pieces == 0 || latest.ranges == Lookahead::kRanges) continue;
    latest.lookahead.starts[latest.ranges] =
        static_cast<const char*>(weight.data) +
        (end - pieces * Lookahead::kPieceBytes - reinterpret_cast<uintptr_t>(weight.data));
    latest.lookahead.pieces[latest.ranges++] = static_cast<int>(pieces);
    latest.pieces_left -= pieces;
  }
  gpu_backend().set_last_parameter(latest.kernel.node, latest.parameters, &latest.lookahead);
}

}  // namespace hotops
