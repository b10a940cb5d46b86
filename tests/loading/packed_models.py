"""What the tests of packed models share, under both engines."""

from hotops._models.shapes import SHAPES

_EXPERT_KERNELS = {"packed_product", "packed_up", "packed_down", "packed_token_down"}


def assert_packed_kernels_ran(launches, weights):
    assert weights
    if any(weight.ndim == 2 for weight in weights):
        assert "packed_product" in {x.kernel for x in launches if "linear" in x.op}
    if any(weight.ndim == 3 for weight in weights):
        assert _EXPERT_KERNELS & {x.kernel for x in launches if x.op == "fused_moe"}


def small_shape(name):
    sizes = dict(vocab_size=1024, hidden_size=256, num_attention_heads=2, num_key_value_heads=2)
    if "llama" in name:
        return SHAPES[name] | sizes | dict(num_hidden_layers=2, intermediate_size=384)
    sizes |= dict(num_hidden_layers=4, linear_num_key_heads=1, linear_num_value_heads=2)
    experts = dict(num_experts=16, moe_intermediate_size=128, shared_expert_intermediate_size=128)
    return SHAPES[name] | sizes | experts
