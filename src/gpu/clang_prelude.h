// Goes before every file that clang compiles as CUDA, to make up for what nvcc has and it lacks.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

// CUDA 11 makes this a macro, which breaks its use as an attribute in libstdc++.
#undef __noinline__

// The hint needs PTX.
#define __ldcs(address) (*(address))

// CUDA 11 declares this only from sm80 on.
#define __bfloat16_as_ushort(value) (static_cast<__nv_bfloat16_raw>(value).x)
