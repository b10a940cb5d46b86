"""The edges of the tiles, steps and pieces into which GPU kernels cut a packed batch."""

import pytest
import torch
from torch import bfloat16, float16

from harness import calls, check
from hotops import _control

large = pytest.mark.large
head_sizes = pytest.mark.parametrize("head_size", [64, 128, 256])


@large
@head_sizes
def test_rows_and_keys_around_a_tile(target, head_size):
    lengths = [79, 80, 81, 128, 129, 192, 193]
    check(target, calls.attention(float16, lengths, lengths, (1, 1), head_size), by_row=True)


@pytest.mark.parametrize("window_left", [-1, 2, 40])
@pytest.mark.parametrize("heads", [(8, 1), (6, 2), (2, 2)], ids=str)
def test_a_few_queries_take_the_decode_kernel(target, heads, window_left):
    """As drafts do. One sequence has no queries, and one has fewer keys than queries."""
    call = calls.attention(
        bfloat16, [133, 4, 20, 2], [4, 4, 0, 3], heads, extras=["gate"], window_left=window_left
    )
    check(target, call.replace(return_lse=True), by_row=True)
    with _control.trace() as launches:
        call.to(target.device).run()
    has_tensor_cores = target.is_gpu and target.level != "portable"
    assert (launches[0].kernel == "decode_attention") == has_tensor_cores


@pytest.mark.parametrize(("heads", "head_size"), [(7, 576), (17, 576), (5, 512)])
def test_a_few_queries_of_wide_heads(target, heads, head_size):
    """Two to four tiles of rows share a block, and the last blocks have fewer."""
    call = calls.attention(bfloat16, [75, 2], [3, 2], (heads, 1), head_size, window_left=69)
    if head_size == 576:
        call = call.replace(value_cache=call["key_cache"], value_size=512)
    check(target, call, by_row=True)


def test_a_token_of_more_heads_than_a_tile_has_rows(target):
    check(target, calls.attention(float16, [20], [2], (200, 1)), by_row=True)


@pytest.mark.parametrize("block_size", [16, 24, 70])
@pytest.mark.parametrize("window_left", [3, 100])
def test_a_page_may_be_dead_up_to_the_window(target, block_size, window_left):
    call = calls.attention(bfloat16, [200], [9], (2, 1), 128, block_size, window_left=window_left)
    dead = torch.arange(200 - 9 - window_left)
    slots = call["block_tables"][0, dead // block_size], dead % block_size
    call["key_cache"][slots] = call["value_cache"][slots] = torch.nan
    check(target, call, by_row=True)


@pytest.mark.parametrize("scale", [0.0, -0.2])
def test_a_scale_that_is_not_positive(target, scale):
    check(target, calls.attention(float16, [150], [20], scale=scale, return_lse=True), by_row=True)


@pytest.mark.parametrize("growth", [1 / 64, 1 / 8])
def test_scores_that_keep_growing(target, growth):
    call = calls.attention(float16, [400], [3], (2, 1), scale=1.0, return_lse=True)
    at = torch.arange(400)
    call["query"].zero_()[..., 0] = growth
    call["key_cache"][call["block_tables"][0, at // 16], at % 16, 0, 0] = at.half()
    check(target, call, by_row=True)


PIECE_OPTIONS = {
    "plain": {},
    "all": {"extras": ["alibi_slopes", "sinks", "gate"], "softcap": 5.0, "window_left": 600},
    "not causal": {"causal": False, "window_right": 2},
}


@pytest.mark.parametrize("options", PIECE_OPTIONS)
def test_contexts_cut_into_pieces(target, options):
    lengths, new = [511, 512, 9, 800], [1, 2, 9, 5]
    call = calls.attention(float16, lengths, new, (2, 1), 72, **PIECE_OPTIONS[options])
    check(target, call.replace(return_lse=True), by_row=True)


@large
@head_sizes
def test_a_prompt_a_chunk_and_decodes_together(target, head_size):
    lengths, new = [300, 2200, 3000, 40, 0], [300, 70, 1, 1, 0]
    call = calls.attention(bfloat16, lengths, new, (6, 2), head_size, extras=["gate"])
    check(target, call, by_row=True)


@large
def test_more_tiles_than_blocks_or_planning_threads(target):
    lengths = [1 + 37 * s % 23 for s in range(530)]
    new = [min(s % 3, length) for s, length in enumerate(lengths)]
    check(target, calls.attention(float16, lengths, new, (2, 2)), by_row=True)


def latents(dtype, lengths, new, heads, block_size=16, **options):
    call = calls.attention(dtype, lengths, new, heads, 576, block_size, **options)
    call = call.replace(value_cache=call["key_cache"], value_size=512, return_lse=True)
    return call.replace(gate=call["gate"][..., :512]) if "gate" in call.tensors else call


@large
@pytest.mark.parametrize("heads", [(20, 1), (64, 1), (128, 1), (142, 2)], ids=str)
def test_latents_in_pieces(target, dtype, heads):
    check(target, latents(dtype, [1, 0, 47, 48, 49, 193, 2100], None, heads), by_row=True)


@large
@pytest.mark.parametrize("block_size", [1, 5, 16, 20, 1056])
def test_latents_in_one_pass(target, block_size):
    """So many sequences fill a card, and the long ones go round the stages more than once."""
    lengths = [500, 385, *(5 * s % 23 for s in range(68))]
    call = latents(bfloat16, lengths, None, (9, 1), block_size, extras=["gate", "sinks"])
    check(target, call, by_row=True)


@large
@pytest.mark.parametrize("options", PIECE_OPTIONS)
def test_a_few_queries_of_latents(target, options):
    """A block's rows begin and end within a token. One sequence has fewer keys than queries."""
    call = latents(float16, [900, 2, 20, 65], [4, 3, 0, 2], (37, 1), **PIECE_OPTIONS[options])
    check(target, call, by_row=True)


@large
@pytest.mark.parametrize("window_left", [3, 100])
def test_latents_may_be_dead_up_to_the_window(target, window_left):
    call = latents(bfloat16, [200], [2], (64, 1), window_left=window_left)
    dead = torch.arange(200 - 2 - window_left)
    call["key_cache"][call["block_tables"][0, dead // 16], dead % 16] = torch.nan
    check(target, call, by_row=True)


@large
def test_scores_of_latents_that_keep_growing(target):
    call = latents(float16, [400, *[1] * 69], None, (2, 1), scale=1.0)
    at = torch.arange(400)
    call["query"].zero_()[:, 0, -1] = 1 / 8
    call["key_cache"][call["block_tables"][0, at // 16], at % 16, 0, -1] = at.half()
    check(target, call, by_row=True)


@large
@pytest.mark.parametrize("page", [-1, calls.FAR_PAST_THE_END])
def test_a_wrong_page_of_latents_harms_no_other_sequence(target, page):
    if not target.is_gpu:
        pytest.skip("the CPU refuses it")
    call = latents(bfloat16, [100, 70], None, (64, 1)).to(target.device)
    before = call.run()["result[0]"]
    call["block_tables"][0, 2] = page
    after = call.run()["result[0]"]
    assert after.isfinite().all()
    assert torch.equal(after[1], before[1])
