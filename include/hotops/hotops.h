// The whole C++ API. docs/ops.md defines each op.
#pragma once

#include "hotops/activation.h"
#include "hotops/attention.h"
#include "hotops/cache.h"
#include "hotops/delta_net.h"
#include "hotops/error.h"
#include "hotops/hardware.h"
#include "hotops/latent.h"
#include "hotops/linear.h"
#include "hotops/lora.h"
#include "hotops/moe.h"
#include "hotops/norm.h"
#include "hotops/rope.h"
#include "hotops/sampling.h"
#include "hotops/weight.h"
