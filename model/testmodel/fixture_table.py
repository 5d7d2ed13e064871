"""The tiny checkpoints that make_fixtures.py writes."""

from dataclasses import dataclass, field
from typing import Any

import torch

TOKENS = 107  # three full pages and a partial one


@dataclass
class Fixture:
    """One checkpoint to make."""

    name: str
    model_type: str
    dtype: torch.dtype
    options: dict[str, Any]
    old_spelling: bool = False  # write config.json as transformers 4 did
    omit: tuple[str, ...] = ()  # keys left to their defaults
    shard_size: str = "1GB"
    bare: bool = False  # save without the head, so that names have no prefix
    generation: dict[str, Any] = field(default_factory=dict)
    outliers: bool = False  # give keys and queries a few huge biases, and record what rounding then costs
    fused: bool = False  # save tensors as transformers 5 holds them, and not as they were published
    wrapper: str = ""  # the model_type that joins it to a vision model
    fp8: bool = False  # store it as Ministral 3 is published, but leave out the shard of the vision model
    large: bool = False  # give a Gemma's residual stream and MLPs activations beyond float16
    mxfp4: bool = False  # store the experts as gpt-oss is published
    tokens: int = TOKENS  # only the last TOKENS of them keep their logits


def sizes(hidden: int, heads: int, kv_heads: int, ffn: int, **more: Any) -> dict[str, Any]:
    """Return the options of Llama or one of its descendants."""
    return {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": ffn,
        **more,
    }


def rope(kind: str, theta: float, **more: Any) -> dict[str, Any]:
    """Return a value for rope_parameters."""
    return {"rope_type": kind, "rope_theta": theta, **more}


GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.0625,
    "logits_scaling": 2.0,
    "rms_norm_eps": 0.05,
    "tie_word_embeddings": True,
}

OSS = {
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "sliding_window": 21,
    "rope_parameters": rope("yarn", 1.5e5, factor=8.0, original_max_position_embeddings=64, truncate=False),
}

TINY_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
TINY_VISION |= {"image_size": 8, "patch_size": 4}
QWEN_VISION = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 8}
QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4}
WRAPPERS: dict[str, dict[str, Any]] = {
    "mistral3": {"vision_config": TINY_VISION | {"model_type": "pixtral", "head_dim": 8}, "tie_word_embeddings": False},
    "gemma3": {"vision_config": TINY_VISION, "mm_tokens_per_image": 4, "tie_word_embeddings": False},
    "gemma4": {},
    "qwen3_5": {"vision_config": QWEN_VISION},
    "qwen3_5_moe": {"vision_config": QWEN_VISION},
}

GEMMA = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = GEMMA | {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 5.0}
GEMMA4_E = GEMMA4 | {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 13,
    "vocab_size_per_layer_input": 101,
}


def delta(key_heads: int, heads: int, key_dim: int, value_dim: int, layers: str) -> dict[str, Any]:
    """Return the options of Qwen3.5's Gated DeltaNets, which are the layers marked d."""
    return {
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": heads,
        "linear_key_head_dim": key_dim,
        "linear_value_head_dim": value_dim,
        "num_hidden_layers": len(layers),
        "layer_types": ["linear_attention" if kind == "d" else "full_attention" for kind in layers],
    }


FIXTURES = [
    Fixture("llama", "llama", torch.float32, sizes(64, 4, 2, 72, rms_norm_eps=1e-5)),
    Fixture(
        "llama2",
        "llama",
        torch.float16,
        sizes(32, 2, 2, 86, rope_parameters=rope("linear", 1e4, factor=2.0)),
        old_spelling=True,
        omit=("num_key_value_heads", "head_dim", "rope_theta", "attention_bias", "mlp_bias"),
    ),
    Fixture(
        "llama3",
        "llama",
        torch.bfloat16,
        sizes(
            64,
            4,
            1,
            48,
            head_dim=32,
            eos_token_id=[97, 99],
            rope_parameters=rope(
                "llama3",
                5e5,
                factor=8.0,
                low_freq_factor=1.0,
                high_freq_factor=4.0,
                original_max_position_embeddings=64,
            ),
        ),
        old_spelling=True,
        shard_size="60KB",
        generation={"eos_token_id": [99, 100]},
    ),
    Fixture(
        "llama-bias",
        "llama",
        torch.bfloat16,
        sizes(
            44,
            2,
            2,
            51,
            head_dim=24,
            attention_bias=True,
            mlp_bias=True,
            rope_parameters=rope("yarn", 1e4, factor=8.0, original_max_position_embeddings=64, truncate=False),
        ),
    ),
    Fixture(
        "smollm2",
        "llama",
        torch.bfloat16,
        sizes(96, 6, 2, 40, tie_word_embeddings=True, rope_parameters=rope("default", 1e5)),
        old_spelling=True,
        omit=("head_dim",),
    ),
    Fixture("mistral", "mistral", torch.bfloat16, sizes(40, 4, 1, 56, head_dim=64, sliding_window=45)),
    Fixture(
        "mistral-long",
        "mistral",
        torch.bfloat16,
        sizes(32, 2, 1, 32, head_dim=32, sliding_window=256, max_position_embeddings=8192),
        tokens=8000,
    ),
    Fixture(
        "qwen2",
        "qwen2",
        torch.bfloat16,
        sizes(
            112,
            7,
            1,
            32,
            tie_word_embeddings=True,
            use_sliding_window=True,
            sliding_window=37,
            max_window_layers=1,
            rope_parameters=rope("yarn", 1e6, factor=4.0, original_max_position_embeddings=128),
        ),
        old_spelling=True,
    ),
    Fixture(
        "qwen2-outliers",
        "qwen2",
        torch.bfloat16,
        sizes(48, 6, 2, 32, head_dim=64, rope_parameters=rope("default", 1e6)),
        outliers=True,
    ),
    Fixture(
        "qwen3",
        "qwen3",
        torch.bfloat16,
        sizes(
            32,
            8,
            1,
            48,
            head_dim=32,
            rms_norm_eps=0.05,  # large enough to show wherever it is left out
            use_sliding_window=True,
            sliding_window=20,
            layer_types=["sliding_attention", "full_attention"],
            rope_parameters=rope("default", 1e6),
        ),
    ),
    Fixture("granite", "granite", torch.bfloat16, sizes(64, 4, 2, 24, **GRANITE), old_spelling=True),
    Fixture(
        "granite-moe",
        "granitemoe",
        torch.bfloat16,
        sizes(32, 2, 1, 32, num_local_experts=5, num_experts_per_tok=3, **GRANITE),
        old_spelling=True,
    ),
    Fixture(
        "mixtral",
        "mixtral",
        torch.bfloat16,
        sizes(32, 2, 1, 24, num_local_experts=4, sliding_window=45),
        old_spelling=True,
        omit=("rope_theta", "rms_norm_eps", "num_experts_per_tok", "head_dim"),
    ),
    Fixture(
        "qwen3-moe",
        "qwen3_moe",
        torch.bfloat16,
        sizes(
            32,
            4,
            1,
            48,
            head_dim=16,
            num_experts=6,
            num_experts_per_tok=2,
            moe_intermediate_size=16,
            norm_topk_prob=True,
        ),
        old_spelling=True,
    ),
    Fixture(
        "qwen3-moe-mixed",  # only its second layer has experts
        "qwen3_moe",
        torch.bfloat16,
        sizes(
            32,
            2,
            1,
            24,
            num_hidden_layers=4,
            decoder_sparse_step=2,
            mlp_only_layers=[3],
            num_experts=5,
            num_experts_per_tok=2,
            moe_intermediate_size=20,
        ),
        omit=("norm_topk_prob",),
        fused=True,
    ),
    Fixture(
        "gpt-oss",
        "gpt_oss",
        torch.bfloat16,
        sizes(40, 4, 2, 24, head_dim=16, swiglu_limit=1.5, layer_types=["full_attention", "sliding_attention"], **OSS),
    ),
    Fixture(
        "gpt-oss-mxfp4",
        "gpt_oss",
        torch.bfloat16,
        sizes(64, 8, 1, 32, head_dim=16, **OSS),
        old_spelling=True,
        mxfp4=True,
    ),
    Fixture(
        "ministral3",
        "ministral3",
        torch.bfloat16,
        sizes(
            32,
            4,
            2,
            48,
            head_dim=16,
            rope_parameters=rope(
                "yarn",
                1e6,
                factor=16.0,
                original_max_position_embeddings=32,
                mscale=1.0,
                mscale_all_dim=1.0,
                llama_4_scaling_beta=0.2,
            ),
        ),
        wrapper="mistral3",
        fp8=True,
    ),
    Fixture(
        "gemma3",
        "gemma3_text",
        torch.bfloat16,
        sizes(
            32,
            2,
            1,
            24,
            head_dim=16,
            query_pre_attn_scalar=16,
            num_hidden_layers=6,
            sliding_window=40,
            rope_parameters={
                "sliding_attention": rope("default", 500.0),
                "full_attention": rope("linear", 1e5, factor=8.0),
            },
        ),
        old_spelling=True,
    ),
    Fixture(
        "gemma3-large",
        "gemma3_text",
        torch.bfloat16,
        sizes(40, 2, 1, 56, head_dim=32, query_pre_attn_scalar=48, tie_word_embeddings=False, **GEMMA),
        fused=True,
        wrapper="gemma3",
        large=True,
    ),
    Fixture(
        "gemma4",
        "gemma4_text",
        torch.bfloat16,
        sizes(32, 2, 2, 40, head_dim=16, attention_k_eq_v=True, num_global_key_value_heads=1, **GEMMA4),
        old_spelling=True,
        wrapper="gemma4",
    ),
    Fixture(
        "gemma4-e",
        "gemma4_text",
        torch.bfloat16,
        sizes(32, 2, 1, 20, head_dim=16, global_head_dim=32, **GEMMA4_E),
        old_spelling=True,
        wrapper="gemma4",
    ),
    Fixture(
        "gemma4-moe",
        "gemma4_text",
        torch.bfloat16,
        sizes(
            32,
            4,
            2,
            24,
            head_dim=16,
            global_head_dim=32,
            enable_moe_block=True,
            num_experts=4,
            top_k_experts=2,
            moe_intermediate_size=16,
            tie_word_embeddings=False,
            **GEMMA4,
        ),
        large=True,
    ),
    Fixture(
        "qwen3.5",
        "qwen3_5_text",
        torch.bfloat16,
        sizes(
            32,
            6,
            1,
            24,
            head_dim=32,
            rms_norm_eps=0.002,  # or the norm of a head that recalls next to nothing would magnify rounding
            max_position_embeddings=8192,
            rope_parameters=rope("default", 1e4, mrope_section=[2, 1, 1], mrope_interleaved=True),
            **delta(2, 4, 16, 12, "ddaa"),
        ),
        wrapper="qwen3_5",
    ),
    Fixture(
        "qwen3.5-moe",
        "qwen3_5_moe_text",
        torch.bfloat16,
        sizes(
            32,
            4,
            2,
            24,
            head_dim=16,
            num_experts=4,
            num_experts_per_tok=2,
            moe_intermediate_size=16,
            shared_expert_intermediate_size=20,
            linear_conv_kernel_dim=3,
            partial_rotary_factor=0.5,
            rope_parameters=rope("yarn", 1e4, factor=2.0, original_max_position_embeddings=256),
            **delta(1, 2, 20, 40, "daa"),
        ),
        fused=True,
    ),
    Fixture("gpt2", "gpt2", torch.float32, {"n_embd": 32, "n_head": 2}),
    Fixture(
        "gpt2-bare",
        "gpt2",
        torch.float16,
        {"n_embd": 32, "n_head": 1, "n_inner": 40, "layer_norm_epsilon": 0.05},
        old_spelling=True,
        omit=("tie_word_embeddings", "scale_attn_weights", "scale_attn_by_inverse_layer_idx"),
        bare=True,
    ),
]
