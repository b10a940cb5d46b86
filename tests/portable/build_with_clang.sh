#!/usr/bin/env bash
# Compiles one file of the portable tier with clang, as CUDA for a card older than sm80, and fails
# if our own code holds what cards like the BI-V100 lack.
# Usage: build_with_clang.sh CLANG CUDA_FOLDER FILE
set -euo pipefail
clang=$1 cuda=$2 file=$3

compile() {
  "$clang" -x cuda -std=c++17 --cuda-path="$cuda" --cuda-gpu-arch=sm_75 --cuda-device-only \
    -isystem "$cuda/include" -include src/gpu/clang_prelude.h -Iinclude -Isrc -Wno-pass-failed \
    -Wno-unknown-cuda-version "$@" "$file" -o -
}

# CUDA's own headers hold PTX, which a vendor replaces with its own. Line markers tell them from ours.
compile -E | awk -v file="$file" '
  /^# [0-9]+ "/ {
    place = $3
    if (place ~ /\/(cub|thrust|cuda\/std|cooperative_groups)[\/.]/) found[place] = "is included"
    next
  }
  place ~ /^"(src|include)\// && /(^|[^a-z_])(asm|__asm|__asm__|__syncwarp)[^a-z_]/ { found[place] = $0 }
  END { for (place in found) { print file ": " place ": " found[place]; failed = 1 } exit failed }'

compile -O1 -S | awk -v file="$file" '
  /\.f64/ && !failed { print file ": computes in double:" $0; failed = 1 }
  END { exit failed }'
