"""The core's choices for vLLM's kernels, against those kernels' needs."""

from pathlib import Path

import pytest

from hotops import _control
from hotops._vllm_patch.request import Request, Workload
from hotops._vllm_patch.selection import select

SAMPLE_PROFILE = Path(__file__).parents[1] / "fitting/samples/format-1.profile"


@pytest.mark.parametrize("conservative", [False, True])
@pytest.mark.parametrize("profile", [*_control.profile_sources(), str(SAMPLE_PROFILE)])
def test_every_choice_fits(profile, conservative):
    card = _control.profile(profile)
    room = 32768 if conservative else card["shared_bytes_per_block"]
    for head_size in (64, 80, 96, 112, 120, 128, 192, 256):
        for experts, top_k in ((8, 2), (256, 8)):
            model = Workload(head_size, experts, 512, top_k)
            chosen = select(Request(profile, conservative, workload=model))
            assert chosen["hardware"]["shared_bytes_per_block"] == room
            assert chosen["decode"]["partition_keys"] == 512
            assert 4 * (chosen["decode"]["one_pass_keys"] + head_size) < room

            attention = [chosen["prefill"], *chosen["autotune"]]
            defaults = [chosen["small_batch"], chosen["large_batch"]]
            by_tokens = list(chosen["by_tokens"].values())
            for tile in attention:
                assert 2 * (tile["rows"] + tile["columns"]) * head_size <= tile["shared_bytes"]
            for tiles, size in ((defaults, 4), (by_tokens, 2)):
                for x in tiles:
                    assert size * x["stages"] * (x["rows"] + x["columns"]) * x["depth"] <= room
            for tile in attention + defaults + by_tokens:
                assert tile["shared_bytes"] <= room
                assert tile["warps"] * card["lanes"] == tile["threads"] <= card["threads_per_block"]
                assert tile["threads"] * tile["registers"] <= card["registers_per_sm"]
                assert {tile["rows"], tile["columns"], tile["depth"]} <= {16, 32, 64, 128, 256}
                assert tile["why"]
            assert [tile["rows"] for tile in defaults] == [16, 64]
            assert by_tokens[0]["rows"] == 16 < by_tokens[-1]["rows"]


@pytest.mark.parametrize(
    ("profile", "head_size", "side", "shared_bytes"),
    [("l4", 256, 64, 73728), ("t4", 256, 32, 65536), ("bi-v100-32k", 256, 16, 32768)],
)
def test_the_prefill_tile_is_the_largest_that_fits(profile, head_size, side, shared_bytes):
    tile = select(Request(profile, workload=Workload(head_size)))["prefill"]
    assert (tile["rows"], tile["shared_bytes"]) == (side, shared_bytes)


def test_a_card_that_nothing_fits_is_refused(tmp_path):
    tiny = tmp_path / "tiny.profile"
    tiny.write_text(SAMPLE_PROFILE.read_text().replace("48 KiB", "8 KiB"))
    with pytest.raises(ValueError, match=r"no launch of vLLM's .* fits Sample card"):
        select(Request(str(tiny)))
