"""Write testdata/: tiny random checkpoints, and the logits transformers gives for them.

Usage: python make_fixtures.py [NAME ...]   (needs torch and transformers 5)
"""

import json
import re
import shutil
import sys
import zlib
from pathlib import Path
from typing import Any

import torch
from fixture_table import FIXTURES, TOKENS, WRAPPERS, Fixture
from safetensors.torch import load_file, save_file
from transformers import (
    AttentionInterface,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    FineGrainedFP8Config,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils.quantization_config import Mxfp4Config

VOCAB = 101  # not a multiple of any vector width
# The deviation of attention scores. Much lower, attention is uniform and hides
# a lost page; much higher, it amplifies the rounding of keys to fp16.
SCORE_DEVIATION = 2.5
# Between the scores of a token's last expert and of the next. It is far more than rounding to bfloat16 moves them.
ROUTER_MARGIN = 0.25
FLOAT16_MAX = 65504


def randomise(model: Any) -> None:
    """Give every parameter values that matter, with activations near 1 and logits near 2."""
    hidden = model.config.get_text_config().hidden_size
    qk_gain = SCORE_DEVIATION**0.5
    for name, p in model.named_parameters():
        owner = name.split(".")[-2]
        if name in ("model.norm.weight", "model.language_model.norm.weight", "transformer.ln_f.weight"):
            p.normal_(0, 2 / hidden**0.5)  # both signs, or a tied head predicts its own input
        elif name == "transformer.ln_f.bias":
            p.normal_(0, 0.5 / hidden**0.5)
        elif name.endswith((".bias", "_bias")):
            p.normal_(0, 0.3)
        elif name.endswith(".sinks"):
            p.normal_(4, 2)  # near a usual log-sum-exp
        elif p.dim() == 1:
            p.normal_(1, 0.2)
        elif owner in ("embed_tokens", "wte", "wpe", "lm_head"):
            p.normal_(0, 1)
        else:
            inputs = p.shape[0] if owner.startswith("c_") else p.shape[-1]  # Conv1D is transposed
            if owner == "experts" and model.config.model_type == "gpt_oss":  # and so are these
                inputs = p.shape[1]
            p.normal_(0, inputs**-0.5)
        if owner in ("q_proj", "k_proj", "q_norm", "k_norm"):
            p *= qk_gain
        elif owner == "c_attn":
            p[..., : 2 * hidden] *= qk_gain


def offset_multipliers(model: Any) -> None:
    """Give a Granite the activations that it would have without its multipliers."""
    c, decoder = model.config, model.model
    decoder.embed_tokens.weight /= c.embedding_multiplier
    decoder.norm.weight *= c.embedding_multiplier * c.logits_scaling
    for name, p in decoder.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            p /= c.residual_multiplier
        elif "q_proj" in name:
            p /= c.attention_multiplier * (c.hidden_size / c.num_attention_heads) ** 0.5


def shape_gemma(model: Any, large: bool) -> None:
    """Give a Gemma the activations that Llama would have. If large, powers of two then take some beyond float16."""
    c, decoder = model.config.get_text_config(), model.get_decoder()
    fourth, stream = c.model_type == "gemma4_text", 2**16 if large else 1
    decoder.embed_tokens.weight *= stream / c.hidden_size**0.5
    decoder.norm.weight *= c.hidden_size**0.5
    if large:  # A head that is tied to such an embedding would need its inputs to be tiny.
        model.lm_head.weight /= c.hidden_size**0.5
    for layer in decoder.layers:
        for norm in (layer.post_attention_layernorm, layer.post_feedforward_layernorm):
            norm.weight *= stream * 0.7 / len(decoder.layers) ** 0.5
        if large:
            layer.mlp.up_proj.weight *= 2**15
        if fourth:
            layer.self_attn.q_norm.weight /= layer.self_attn.head_dim**0.5
            layer.layer_scalar.uniform_(0.5, 0.8)
        if fourth and c.hidden_size_per_layer_input:
            layer.post_per_layer_input_norm.weight *= 0.7 / len(decoder.layers) ** 0.5
            layer.layer_scalar += 0.25  # or the first of so many layers would hardly show
        if fourth and c.enable_moe_block:
            layer.router.scale *= c.hidden_size**0.5
            layer.router.per_expert_scale.copy_(torch.linspace(0.6, 1.5, c.num_experts))
            layer.experts.gate_up_proj[:, c.moe_intermediate_size :] *= 2**15 if large else 1
    if not fourth:
        decoder.layers[0].input_layernorm.weight.fill_(1)  # which is stored as zeros
        for name, p in decoder.named_parameters():
            p -= 1 if name.endswith("norm.weight") else 0


def shape_qwen35(model: Any) -> None:
    """Give a Qwen3.5 norms that add 1 to their weights, and heads that remember from a few tokens to hundreds."""
    for name, p in model.get_decoder().named_parameters():
        if name.endswith("A_log"):
            p.copy_(torch.linspace(-5, -1, len(p)))
        elif name.endswith("o_proj.weight"):  # whose input the gate shrinks
            p *= 2
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            p -= 1


def add_draft_head(path: Path) -> None:
    """Add a tensor of the head that Qwen3.5 is published with, and that transformers drops."""
    save_file(load_file(path) | {"mtp.fc.weight": torch.ones(4, 8).bfloat16()}, path, {"format": "pt"})


def add_unread_keys(path: Path) -> None:
    """Give a Gemma 4's layer 3, which stores no KV, the tensors for it, as E2B and E4B are published."""
    tensors = load_file(path)
    first = [name for name in tensors if re.search(r"\.0\.self_attn\.[kv]_", name)]
    save_file(tensors | {name.replace(".0.", ".3."): tensors[name].clone() for name in first}, path, {"format": "pt"})


def check_large(model: Any, tokens: torch.Tensor) -> None:
    """Fail unless the residual stream, and the input of each down projection, pass the range of float16."""
    layers, largest = model.get_decoder().layers, []
    for module in [layer.mlp.down_proj for layer in layers] + [model.get_decoder().norm]:
        module.register_forward_pre_hook(lambda _, inputs: largest.append(inputs[0].abs().max().item()))
    model(tokens[None], use_cache=False)
    print("the largest activations are", largest)
    if min(largest) <= FLOAT16_MAX:
        raise SystemExit("some fit float16")


def store_fp8(folder: Path) -> None:
    """Give each of the text model's projections one scale, and the other tensors a shard of their own."""
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    for name in [name for name in tensors if name.startswith("language_model.") and name.endswith("_proj.weight")]:
        scale = (tensors[name].float().abs().max() / 440).bfloat16()
        tensors[name] = (tensors[name].float() / scale.float()).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scale
        tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(0.01).bfloat16()
    shards = {name: "text.safetensors" if "language_model." in name else "vision.safetensors" for name in tensors}
    for shard in set(shards.values()):
        save_file({name: t for name, t in tensors.items() if shards[name] == shard}, folder / shard, {"format": "pt"})
    index = {"metadata": {}, "weight_map": shards}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def router_scores(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """Return [layer][token][expert]."""
    if model.config.model_type != "gemma4_text":
        return torch.stack(model(tokens, use_cache=False, output_router_logits=True).router_logits)
    scores: list[torch.Tensor] = []
    routers = [layer.router.proj for layer in model.model.layers]
    hooks = [router.register_forward_hook(lambda _, __, out: scores.append(out)) for router in routers]
    model(tokens, use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(scores)


def clearly_routed(model: Any, chosen: int, count: int) -> torch.Tensor:
    """Draw tokens one by one, each until no router is near a tie, so that rounding cannot change its experts."""
    tokens = torch.zeros(0, dtype=torch.long)
    while len(tokens) < count:
        tries = torch.cat([tokens.expand(8, -1), torch.randint(VOCAB, (8, 1))], 1)
        scores = router_scores(model, tries).unflatten(1, tries.shape)[:, :, -1].sort(descending=True).values
        margins = (scores[..., chosen - 1] - scores[..., chosen]).amin(0)
        if margins.max() >= ROUTER_MARGIN:
            tokens = tries[margins.argmax()]
    return tokens


def add_outliers(model: Any) -> None:
    """Give three slowly turning channels of each head a key bias of 130 to 400 and a query bias of 10 to 20."""
    dim = model.config.head_dim
    channels = [dim // 2 - 2, dim // 2 - 1, dim - 3]
    for layer in model.model.layers:
        for projection, least, most in ((layer.self_attn.k_proj, 130, 400), (layer.self_attn.q_proj, 10, 20)):
            bias = projection.bias.view(-1, dim)
            size = torch.empty(len(bias), len(channels)).uniform_(least, most)
            bias[:, channels] = size * torch.randn_like(size).sign()


def attend_to_fp16(module: Any, query: Any, key: Any, value: Any, *args: Any, **options: Any) -> Any:
    """Attend in float32 to keys and values that were rounded to fp16."""
    return sdpa_attention_forward(module, query, key.half().float(), value.half().float(), *args, **options)


def rounding_errors(folder: Path, tokens: torch.Tensor, logits: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return transformers' own mean error in a sampled token's log-probability, for two ways of rounding."""
    AttentionInterface.register("fp16_kv", attend_to_fp16)
    errors = {}
    for name, dtype, attention in (("fp16_kv", torch.float32, "fp16_kv"), ("bfloat16", torch.bfloat16, "sdpa")):
        model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation=attention)
        got = model(tokens[None], use_cache=False).logits[0].float().log_softmax(-1)
        errors[f"{name}_error"] = (got.exp() * (got - logits.log_softmax(-1)).abs()).sum(-1).mean()[None]
    return errors


def store_mxfp4(path: Path) -> None:
    """Give a gpt-oss's experts random codes and scales in place of their weights."""
    tensors = load_file(path)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(122, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    save_file(tensors, path, {"format": "pt"})


def respell(config: dict[str, Any]) -> None:
    """Rewrite a configuration in the words of transformers 4, as most published ones are."""
    config["torch_dtype"] = config.pop("dtype")
    if config["model_type"] == "gemma4":  # which is published with keys for the global layers
        text = config["text_config"]
        heads = next(iter(text.pop("per_layer_config").values()))
        text["global_head_dim"] = heads["head_dim"]
        text["num_global_key_value_heads"] = heads.get("num_key_value_heads")
        return
    config.pop("layer_types", None)
    if config["model_type"] == "gemma3_text":
        config["rope_local_base_freq"] = config["rope_parameters"]["sliding_attention"]["rope_theta"]
        config["rope_parameters"] = config["rope_parameters"]["full_attention"]
    if scaling := config.pop("rope_parameters", None):
        config["rope_theta"] = scaling.pop("rope_theta")
        kind = scaling.pop("rope_type")
        key = "rope_type" if kind == "llama3" or config["model_type"] == "gemma3_text" else "type"
        config["rope_scaling"] = None if kind == "default" else {key: kind, **scaling}


@torch.no_grad()
def make(fixture: Fixture, folder: Path) -> None:
    """Save a checkpoint, then score it as loaded back from those very files."""
    torch.manual_seed(zlib.crc32(fixture.name.encode()))
    common = {
        "vocab_size": VOCAB,
        "num_hidden_layers": 2,
        "max_position_embeddings": 512,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    described = AutoConfig.for_model(fixture.model_type, **common | fixture.options)
    auto: Any = AutoModelForImageTextToText if fixture.wrapper else AutoModelForCausalLM
    if fixture.wrapper:
        described = AutoConfig.for_model(fixture.wrapper, text_config=described, **WRAPPERS[fixture.wrapper])
    model: Any = auto.from_config(described)
    randomise(model)
    if fixture.model_type.startswith("gemma"):
        shape_gemma(model, fixture.large)
    if fixture.model_type.startswith("qwen3_5"):
        shape_qwen35(model)
    if fixture.model_type.startswith("granite"):
        offset_multipliers(model)
    if fixture.outliers:
        add_outliers(model)
    model.to(fixture.dtype)
    model.generation_config.update(**fixture.generation)
    saved = model.base_model if fixture.bare else model
    saved.save_pretrained(folder, max_shard_size=fixture.shard_size, save_original_format=not fixture.fused)

    path = folder / "config.json"
    config = json.loads(path.read_text())
    config["architectures"] = [type(model).__name__]
    if fixture.old_spelling:
        respell(config)
    for key in fixture.omit:
        del config[key]
    options: dict[str, Any] = {"dtype": torch.float32, "attn_implementation": "eager"}
    if fixture.wrapper == "qwen3_5":
        add_draft_head(folder / "model.safetensors")
    if fixture.options.get("num_kv_shared_layers"):
        add_unread_keys(folder / "model.safetensors")
    if fixture.mxfp4:
        store_mxfp4(folder / "model.safetensors")
        config["quantization_config"] = {"quant_method": "mxfp4"}
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    if fixture.fp8:
        store_fp8(folder)
        config["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "static",
            "weight_block_size": None,
            "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
        }
        options["quantization_config"] = FineGrainedFP8Config(dequantize=True)
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")

    loaded: Any = auto.from_pretrained(folder, **options).float()
    (folder / "vision.safetensors").unlink(missing_ok=True)
    chosen = getattr(loaded.config, "num_experts_per_tok", getattr(loaded.config, "top_k_experts", None))
    tokens = clearly_routed(loaded, chosen, fixture.tokens) if chosen else torch.randint(VOCAB, (fixture.tokens,))
    logits = loaded(tokens[None], use_cache=False).logits[0, -TOKENS:]
    if fixture.large:
        check_large(loaded, tokens)
    errors = rounding_errors(folder, tokens, logits) if fixture.outliers else {}
    save_file({"tokens": tokens.int(), "logits": logits, **errors}, folder / "expected.safetensors")


def main() -> None:
    """Replace the fixtures that are named, or else all."""
    root = Path(__file__).parent / "testdata"
    by_name = {fixture.name: fixture for fixture in FIXTURES}
    for name in sys.argv[1:] or by_name:
        shutil.rmtree(root / name, ignore_errors=True)
        make(by_name[name], root / name)


if __name__ == "__main__":
    main()
