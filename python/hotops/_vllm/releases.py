"""What differs between vLLM's releases, and what hotops asks of one that it has not met."""

import dataclasses
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import vllm
from torch import Tensor


class Release(NamedTuple):
    """What hotops does in a release beyond running the decoder. An untested one gets none of it."""

    # hotops' runner and sampler rest on more of vLLM's insides than a check of hooks could cover.
    runner_platforms: tuple[str, ...] = ()
    # The scheduler may ask a delta net to store its state part-way through a prefill.
    stores_checkpoints: bool = False
    # Packing a quantised checkpoint rests on how vLLM splits and loads its layers.
    packs_weights: bool = False
    # Speculative decoding rests on where vLLM keeps the states of drafts, and on its drafters.
    verifies_drafts: bool = False
    # LoRA rests on how vLLM wraps its layers, and where it keeps each token's adapter.
    runs_adapters: bool = False
    # Latent attention rests on how vLLM builds its own, and on how it describes that cache.
    runs_latent_attention: bool = False
    # Replaying whole steps rests on knowing all that vLLM's runner does in one.
    replays_steps: bool = False


TESTED = {
    "0.25.1": Release(runner_platforms=("cuda",)),
    "0.32.0": Release(packs_weights=True),
    "0.36.0": Release(
        runner_platforms=("cuda", "cpu"),
        stores_checkpoints=True,
        packs_weights=True,
        verifies_drafts=True,
        runs_adapters=True,
        runs_latent_attention=True,
        replays_steps=True,
    ),
}

# Each object, and the parameters or fields of it that hotops uses.
_HOOKS = {
    "vllm.config:VllmConfig.try_verify_and_update_config": (),
    "vllm.model_executor.model_loader.utils:get_model_architecture": ("model_config",),
    "vllm.forward_context:ForwardContext": ("attn_metadata",),
    "vllm.v1.attention.backend:AttentionBackend.is_ssm": (),
    "vllm.v1.attention.backend:AttentionCGSupport.ALWAYS": (),
    "vllm.v1.attention.backend:AttentionMetadataBuilder.build": ("common_attn_metadata",),
    "vllm.v1.attention.backend:CommonAttentionMetadata": (
        "block_table_tensor",
        "max_query_len",
        "num_actual_tokens",
        "num_reqs",
        "query_start_loc",
        "seq_lens",
        "slot_mapping",
    ),
    "vllm.v1.attention.backends.registry:register_backend": ("backend", "class_path"),
    "vllm.model_executor.layers.mamba.abstract:MambaBase.get_attn_backend": (),
    "vllm.model_executor.layers.mamba.mamba_utils:is_conv_state_dim_first": (),
}

# The fields of a batch's metadata that hotops reads, or that only repeat what those say.
_PLAIN_FIELDS = frozenset(
    """
    block_table_tensor max_query_len num_actual_tokens num_reqs query_start_loc seq_lens
    slot_mapping is_prefilling logits_indices_padded max_logits_per_req max_seq_len
    num_logits_indices positions query_start_loc_cpu req_idx seq_lens_cpu_upper_bound
    _num_computed_tokens_cache _num_computed_tokens_cpu _seq_lens_cpu _token_to_req_indices_cache
    """.split()  # noqa: SIM905
)
# These ask for work that hotops lacks, and only under settings that leave the mixers to vLLM.
_AVOIDED_FIELDS = frozenset(
    """
    causal dcp_local_seq_lens dcp_local_seq_lens_cpu dcp_local_seq_lens_cpu_upper_bound
    encoder_seq_lens encoder_seq_lens_cpu mamba_prefill_checkpoints mm_req_doc_ranges
    replayssm_decode_base_cpu rswa_prefix_lens
    """.split()  # noqa: SIM905
)


def version() -> str:
    return str(vllm.__version__.partition("+")[0])


def installed() -> Release:
    return TESTED.get(version(), Release())


def misfit() -> str | None:
    """Why hotops must leave this vLLM alone, if it must."""
    from vllm.platforms import current_platform

    if not (current_platform.is_cpu() or current_platform.is_cuda()):
        return f"vLLM's platform is {type(current_platform).__name__}, not the CPU or CUDA"
    if version() not in TESTED and (missing := _missing_hooks()):
        return (
            f"vLLM {vllm.__version__} lacks {', '.join(missing)}; "
            f"the tested versions are {', '.join(TESTED)}"
        )
    return None


def unsupported_fields() -> dict[str, Any]:
    """The fields of a batch's metadata that must keep their defaults, and those defaults."""
    from vllm.v1.attention import backend

    supported = set(_PLAIN_FIELDS)
    if installed().stores_checkpoints:
        supported.add("mamba_prefill_checkpoints")
    fields = dataclasses.fields(backend.CommonAttentionMetadata)
    return {field.name: field.default for field in fields if field.name not in supported}


def unknown_fields() -> list[str]:
    """Those of them for which hotops cannot tell which settings make vLLM set them."""
    return sorted(unsupported_fields().keys() - _AVOIDED_FIELDS)


def checkpoints_in(batch: Any) -> Any:
    """Of a batch, or of its metadata."""
    return getattr(batch, "mamba_prefill_checkpoints", None)


def returns_routed_experts(config: Any) -> bool:
    owner = getattr(config, "aux_output_config", config.model_config)
    return getattr(owner, "enable_return_routed_experts", False)


def uses_second_runner(config: Any) -> bool:
    return getattr(config, "use_v2_model_runner", True)


def prefer_second_runner(is_ours: Callable[[Any], bool]) -> None:
    """0.25.1 gives most models its first runner, which 0.36 no longer has."""
    from vllm.config import VllmConfig

    if version() != "0.25.1":
        return
    is_second_by_default = VllmConfig._is_default_v2_model_runner_model

    def prefers_second(config: Any) -> bool:
        # Only the first runner honours a request's thinking budget.
        can_switch = is_ours(config) and config.reasoning_config is None
        return can_switch or bool(is_second_by_default(config))

    VllmConfig._is_default_v2_model_runner_model = prefers_second


def scores_prompts(runner: Any) -> bool:
    """Whether a request under way wants log-probabilities at its prompt's tokens."""
    scorer = runner.prompt_logprobs_worker
    return bool(scorer.in_progress_prompt_logprobs or getattr(scorer, "token_id_scores", None))


def graph_among(arguments: Sequence[Any]) -> Any:
    """From the arguments of `prepare_inputs` after the first: the graph that the step will run."""
    return arguments[0 if version() == "0.25.1" else 1]


def sampled_rows(arguments: Sequence[Any]) -> tuple[Tensor, Any, Tensor]:
    """From the arguments of `Sampler.sample`: the requests, the same on the host, and positions."""
    on_host = 1 if version() == "0.25.1" else 2
    return arguments[0], arguments[on_host], arguments[on_host + 1]


def logit_edits(sampler: Any) -> Sequence[Any]:
    """Arrays that are nonzero for each request whose logits vLLM must edit before hotops draws."""
    states = sampler.sampling_states
    if version() == "0.25.1":
        return (
            sampler.logit_bias_state.use_logit_bias,
            sampler.penalties_state.use_penalty,
            sampler.bad_words_state.num_bad_words.np,
            states.min_p.np,
        )
    # This flag covers every logits processor, and would cover top-k and top-p too.
    states.masks_logits = lambda request: states.min_p.np[request] != 0
    return (sampler.may_mask_logits,)


def adjust_every_config(adjust: Callable[[Any], None]) -> None:
    """Runs `adjust` after the model's own changes to a config, and before defaults fill it."""
    from vllm.config import VllmConfig

    update = VllmConfig.try_verify_and_update_config

    def update_and_adjust(config: Any) -> None:
        update(config)
        adjust(config)

    VllmConfig.try_verify_and_update_config = update_and_adjust


def _missing_hooks() -> list[str]:
    missing = []
    for path, names in _HOOKS.items():
        try:
            hook = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            missing.append(path)
            continue
        missing += [
            f"{path}({name})" for name in names if name not in inspect.signature(hook).parameters
        ]
    return missing
