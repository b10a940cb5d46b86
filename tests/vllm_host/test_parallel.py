"""Two ranks on the CPU give what one gives."""

import pytest

from vllm_host.engines import HYBRID, assert_right, checkpoint, cpu_only, engine, generate, prompts

pytestmark = cpu_only

PROMPTS = prompts([1, 70, 5, 41])


def share_of_the_experts(worker):
    layer = worker.get_model().language_model.model.forward._decoder.layers[0]
    return layer.feed_forward.expert_start, *layer.feed_forward.w2.shape


@pytest.mark.parametrize(
    ("splits_experts", "shares"),
    [(False, [[0, 5, 96, 32], [0, 5, 96, 32]]), (True, [[0, 3, 96, 64], [3, 2, 96, 64]])],
    ids=["tensor", "expert"],
)
def test_two_ranks(tmp_path, monkeypatch, splits_experts, shares):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    saved = checkpoint(tmp_path, HYBRID)
    with engine(saved) as llm:
        expected = generate(llm, PROMPTS)
    with engine(saved, tensor_parallel_size=2, enable_expert_parallel=splits_experts) as llm:
        outputs = generate(llm, PROMPTS)
        assert list(map(list, llm.collective_rpc(share_of_the_experts))) == shares
    assert [x.outputs[0].token_ids for x in outputs] == [x.outputs[0].token_ids for x in expected]
    assert_right(saved, outputs)
