// How a lane group of the portable kernel attends to a round of 32 keys, one for each lane.
//
// Both products keep their operands in registers for many rows. For the scores, a quad of lanes
// shares the columns of four keys. For the values, a team of lanes spans a key's columns, and the
// teams take the keys in turns.
#pragma once

#include "gpu/reduce.h"
#include "gpu/slice.h"
#include "ops/attention/policy.h"
#include "ops/attention/rows.h"
#include "ops/cache/fp8.h"

namespace hotops::gpu {

// Read in place of what does not exist. A load that may be skipped would be waited for at once.
static __device__ uint4 kZeros;

// Eight of a head's columns. A lane's packs lie `lanes` apart.
template <class P>
struct HeadPart {
  using T = typename P::Element;
  static constexpr int kPacks = kSliceLength / P::kLength;

  P packs[kPacks];

  // Of element i, counted from the part's start.
  HOTOPS_DEVICE static int column(int i, int lanes) {
    return (i / P::kLength * lanes + (thread_index() & (lanes - 1))) * P::kLength + i % P::kLength;
  }

  // It is zeros past the head's end, or if the head is null.
  template <bool IsFp8>
  HOTOPS_DEVICE static HeadPart load(const void* head, int start, int head_size, int lanes) {
    HeadPart part;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const int at = start + column(i * P::kLength, lanes);
      using Stored = std::conditional_t<IsFp8, Float8, T>;
      const Stored* from = head != nullptr && at < head_size
                               ? static_cast<const Stored*>(head) + at
                               : reinterpret_cast<const Stored*>(&kZeros);
      if constexpr (IsFp8) {
        part.packs[i] = load_codes<P>(from);
      } else {
        part.packs[i] = P::load(from);
      }
    }
    return part;
  }

  template <bool IsFp8>
  HOTOPS_DEVICE float value(int i) const {
    const P& pack = packs[i / P::kLength];
    return IsFp8 ? code_value(pack, i % P::kLength) : pack.values()[i % P::kLength];
  }

  template <bool IsFp8>
  HOTOPS_DEVICE Floats<kSliceLength> values() const {
    if constexpr (kPacks == 1 && !IsFp8) {
      return packs[0].values();
    } else {
      Floats<kSliceLength> all;
#pragma unroll
      for (int i = 0; i < kSliceLength; ++i) all[i] = value<IsFp8>(i);
      return all;
    }
  }
};

HOTOPS_DEVICE const void* shuffle_address(const void* address, int from_lane) {
  const auto bits = reinterpret_cast<uint64_t>(address);
  const uint64_t high = shuffle(static_cast<uint32_t>(bits >> 32), from_lane);
  return reinterpret_cast<const void*>(high << 32 |
                                       shuffle(static_cast<uint32_t>(bits), from_lane));
}

// Adds up x of two lanes. The one with the bit `mask` gets the upper half of the sums.
template <int N>
HOTOPS_DEVICE Floats<N / 2> add_and_split(const Floats<N>& x, int mask) {
  const bool is_upper = (lane_index() & mask) != 0;
  Floats<N / 2> sums;
#pragma unroll
  for (int i = 0; i < N / 2; ++i)
    sums[i] = (is_upper ? x[N / 2 + i] : x[i]) + shuffle_xor(is_upper ? x[i] : x[N / 2 + i], mask);
  return sums;
}

constexpr int kQuadLanes = 4;

// Keys and values are loaded a chunk at a time, while another block computes.
// An address is that of this lane's own key or value, and may be null.
template <class P, int Rows, int Columns, bool IsFp8>
class KeyRounds {
  using Part = HeadPart<P>;
  static constexpr int kValueParts = Columns / kSliceLength;
  static constexpr int kParts = P::kLength == kSliceLength && !IsFp8 ? 16 : 4 * kValueParts;
  static constexpr int kStepColumns = kQuadLanes * kSliceLength;
  static constexpr int kChunkColumns = kParts / kQuadLanes * kStepColumns;
  static constexpr int kChunkTurns = kParts / kValueParts;

  struct Chunk {
    Part parts[kParts];
  };

 public:
  // A lane has the scores of its quad's four keys for this many rows, as [row][key].
  static constexpr int kOwnRows = Rows / kQuadLanes;
  using Scores = Floats<kOwnRows * kQuadLanes>;

  HOTOPS_DEVICE static int first_own_row() { return lane_index() % kQuadLanes * kOwnRows; }
  HOTOPS_DEVICE static int quad_start() { return lane_index() / kQuadLanes * kQuadLanes; }

  // Puts one row into shared memory, in the order in which the lanes load the keys' columns.
  HOTOPS_DEVICE static void stage_query(float* to, const void* query, int head_size) {
    for (int place = lane_index() * kSliceLength; place < staged_query_columns(head_size);
         place += kGroupLanes * kSliceLength) {
      const int start = place / kStepColumns * kStepColumns;
      const Part part = Part::template load<false>(query, start, head_size, kQuadLanes);
      store_floats(to + place, part.template values<false>());
    }
  }

  HOTOPS_DEVICE KeyRounds(int head_size, int value_size, int team_lanes)
      : head_size_(head_size), value_size_(value_size), team_lanes_(team_lanes) {}

  HOTOPS_DEVICE Scores multiply_keys(const float* queries, const void* key) const {
    const int width = staged_query_columns(head_size_);
    queries += lane_index() % kQuadLanes * kSliceLength;
    Floats<Rows * kQuadLanes> sums{};
#pragma unroll 1
    for (int start = 0; start < width; start += kChunkColumns) {
      const Chunk chunk = load_keys(key, start);
      keep_loads_together();
#pragma unroll
      for (int step = 0; step < kParts / kQuadLanes; ++step) {
        if (step % 2 == 0 && start + step * kStepColumns >= width) break;
#pragma unroll
        for (int r = 0; r < Rows; ++r) {
          const auto q =
              load_floats<kSliceLength>(queries + r * width + start + step * kStepColumns);
#pragma unroll
          for (int j = 0; j < kQuadLanes; ++j) {
            const auto k = chunk.parts[step * kQuadLanes + j].template values<IsFp8>();
            sums[r * kQuadLanes + j] = dot(q, k, sums[r * kQuadLanes + j]);
          }
        }
      }
    }
    return add_and_split(add_and_split(sums, 2), 1);
  }

  HOTOPS_DEVICE void add_values(Floats<Columns> (&weighted)[Rows], const Scores& shares,
                                const void* value) const {
#pragma unroll 1
    for (int first = 0; first < team_lanes_; first += kChunkTurns) {
      const Chunk chunk = load_values(value, first);
      keep_loads_together();
#pragma unroll
      for (int turn = 0; turn < kChunkTurns; ++turn) {
        if (turn == kLeastTeamLanes && turn == team_lanes_) break;
        const int quad = team_start() + first + turn / kQuadLanes * kQuadLanes;
#pragma unroll
        for (int r = 0; r < Rows; ++r) {
          const float share =
              shuffle(shares[r % kOwnRows * kQuadLanes + turn % kQuadLanes], quad + r / kOwnRows);
#pragma unroll
          for (int i = 0; i < Columns; ++i) {
            const Part& part = chunk.parts[turn * kValueParts + i / kSliceLength];
            weighted[r][i] += share * part.template value<IsFp8>(i % kSliceLength);
          }
        }
      }
    }
  }

  // In a head, of element i of a lane's weighted values.
  HOTOPS_DEVICE int column(int i) const {
    return i / kSliceLength * kSliceLength * team_lanes_ +
           Part::column(i % kSliceLength, team_lanes_);
  }

 private:
  // A team takes the keys of its own lanes.
  HOTOPS_DEVICE int team_start() const { return lane_index() & -team_lanes_; }

  HOTOPS_DEVICE Chunk load_keys(const void* own, int start) const {
    Chunk chunk;
#pragma unroll
    for (int j = 0; j < kQuadLanes; ++j) {
      const void* key = shuffle_address(own, quad_start() + j);
#pragma unroll
      for (int step = 0; step < kParts / kQuadLanes; ++step) {
        chunk.parts[step * kQuadLanes + j] =
            Part::template load<IsFp8>(key, start + step * kStepColumns, head_size_, kQuadLanes);
      }
    }
    return chunk;
  }

  HOTOPS_DEVICE Chunk load_values(const void* own, int first_turn) const {
    Chunk chunk;
#pragma unroll
    for (int turn = 0; turn < kChunkTurns; ++turn) {
      const void* value = shuffle_address(own, (team_start() + first_turn + turn) % kGroupLanes);
#pragma unroll
      for (int i = 0; i < kValueParts; ++i) {
        chunk.parts[turn * kValueParts + i] = Part::template load<IsFp8>(
            value, i * kSliceLength * team_lanes_, value_size_, team_lanes_);
      }
    }
    return chunk;
  }

  int head_size_;
  int value_size_;
  int team_lanes_;
};

}  // namespace hotops::gpu
