"""Write the GGUF fixtures beside this script, with the gguf library and llama.cpp.

Usage: python generate.py LLAMA_CPP_SOURCE LLAMA_TOKENIZE [types|families|vocabularies|mix ...]

The part mix also needs llama-quantize beside LLAMA_TOKENIZE, and libllama in ../lib from there.
"""

import argparse
import json
import runpy
import shutil
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any

import gguf
import numpy as np

HERE = Path(__file__).parent
CHECKPOINTS, TOKENIZERS = HERE / "../../testmodel/testdata", HERE / "../../tokenizer/testdata"
TYPES = "F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4"
FAMILIES = {
    "llama2": ["--outtype", "f16"],
    "llama3": ["--outtype", "bf16", "--split-max-tensors", "12", "--no-tensor-first-split"],
    "llama-bias": ["--outtype", "bf16"],
    "smollm2": ["--outtype", "q8_0"],
    "qwen2": ["--outtype", "bf16"],
    "qwen3": ["--outtype", "bf16"],
    "gpt2": ["--outtype", "f32"],
    "granite": ["--outtype", "bf16"],
    "granite-moe": ["--outtype", "q8_0"],
    "mixtral": ["--outtype", "bf16"],
    "qwen3-moe": ["--outtype", "bf16"],
    "gpt-oss-mxfp4": ["--outtype", "bf16"],
    "ministral3": ["--outtype", "f32"],
    "gemma3": ["--outtype", "bf16"],
    "gemma4": ["--outtype", "bf16"],
    "gemma4-e": ["--outtype", "bf16"],
    "gemma4-moe": ["--outtype", "bf16"],
    "qwen3.5": ["--outtype", "bf16"],
    "qwen3.5-moe": ["--outtype", "bf16", "--no-mtp"],
    "qwen3.5-mtp": ["--outtype", "bf16"],
}
# tokenizer.ggml.pre, to the tokenizer whose vocabulary it gets. SentencePiece has no pre-tokenizer.
VOCABULARIES = {"gpt-2": "gpt2", "smollm": "gpt2", "llama-bpe": "llama3", "qwen2": "qwen", "tekken": "nemo"}
VOCABULARIES |= {"gpt-4o": "o200k", "qwen35": "qwen"}
MERGED_PIECES = {"gemma4": "llama2"}
PIECES = {"sentencepiece": "mistral", "sentencepiece-ties": "llama2"}


def finish(writer: Any) -> None:
    """Write a file out."""
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_types() -> None:
    """Write two rows of random bytes in each type, beside the library's values for them."""
    rng, writer = np.random.default_rng(0), gguf.GGUFWriter(HERE / "types.gguf", "none")
    for name in TYPES.split():
        kind = gguf.GGMLQuantizationType[name]
        size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        blocks = rng.integers(0, 256, (2 * (1024 if size > 1 else 64) // size, block_bytes), np.uint8)
        if name == "MXFP4":
            blocks[:3, 0] = 0, 1, 2  # subnormal scales
        with np.errstate(all="ignore"):
            finite = np.isfinite(gguf.dequantize(blocks, kind)).all(-1)
        stored = blocks[finite][: len(blocks) // 2].reshape(2, -1)
        writer.add_tensor(name, stored, raw_dtype=kind)
        writer.add_tensor(f"{name}.values", gguf.dequantize(stored, kind))
    finish(writer)


def write_families(source: Path) -> None:
    """Convert some of the tiny checkpoints with llama.cpp's converter. They have no tokenizer."""
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    for module in [name for name in sys.modules if name.split(".")[0] == "gguf"]:
        del sys.modules[module]  # The converter needs its own version.
    converter = runpy.run_path(str(source / "convert_hf_to_gguf.py"))
    for name, flags in FAMILIES.items():
        with tempfile.TemporaryDirectory() as folder:
            fixture = CHECKPOINTS / name.replace("-mtp", "-moe")
            shutil.copytree(fixture, folder, ignore=shutil.ignore_patterns("expected*"), dirs_exist_ok=True)
            config = json.loads(Path(folder, "config.json").read_text())
            if name == "gpt2":
                Path(folder, "config.json").write_text(json.dumps(config | {"n_ctx": config["n_positions"]}))
            if name == "mixtral":  # The converter has no defaults for these.
                stated = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_experts_per_tok": 2}
                Path(folder, "config.json").write_text(json.dumps(config | stated))
            if name == "qwen3.5":  # which has a tensor of the head that drafts tokens
                config["text_config"]["mtp_num_hidden_layers"] = 1
                Path(folder, "config.json").write_text(json.dumps(config))
            if name == "qwen3.5-mtp":
                shutil.copy(CHECKPOINTS / "../mtp/qwen3.5-moe.safetensors", Path(folder, "model-mtp.safetensors"))
            if name.startswith("gemma"):  # The converter cuts the embedding to the tokenizer's size.
                spec = {"model": {"vocab": [0] * config.get("text_config", config)["vocab_size"]}, "added_tokens": []}
                Path(folder, "tokenizer.json").write_text(json.dumps(spec))
            if name == "ministral3":  # It needs every shard of the index.
                index = Path(folder, "model.safetensors.index.json")
                Path(folder, "text.safetensors").rename(index.with_name("model.safetensors"))
                index.unlink()
            sampling = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05, "mirostat": 2}
            Path(folder, "generation_config.json").write_text(json.dumps(sampling if name == "qwen3" else {}))
            model = converter["get_model_class"](config["architectures"][0])
            for own in (model, getattr(model, "Ministral3Model", model)):
                own.set_vocab = lambda self: self.gguf_writer.add_tokenizer_model("none")
            sys.argv = ["convert", folder, "--model-name", name, "--outfile", str(HERE / f"{name}.gguf"), *flags]
            converter["main"]()


def write_unmixed(path: Path) -> None:
    """Write a random Llama with a tied head, whose rows are as long as a block of the K-quants."""
    rng, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_context_length(160)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(256)
    writer.add_head_count(4)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(32)
    writer.add_tokenizer_model("none")
    wide = dict.fromkeys(["attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down"], 256)
    matrices = {f"blk.0.{name}": rows for name, rows in (wide | {"attn_k": 64, "attn_v": 64}).items()}
    for name, rows in (matrices | {"token_embd": 32}).items():
        writer.add_tensor(f"{name}.weight", rng.normal(0, 0.08, (rows, 256)).astype(np.float32))
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        writer.add_tensor(f"{name}.weight", rng.uniform(0.5, 1.5, 256).astype(np.float32))
    finish(writer)


def write_mix(tools: Path) -> None:
    """Have llama.cpp quantise that to Q4_K_M. Record transformers' answers, and the errors of it and of llama.cpp."""
    path = HERE / "mix-Q4_K_M.gguf"
    with tempfile.TemporaryDirectory() as folder:
        write_unmixed(Path(folder, "f32.gguf"))
        subprocess.run([tools / "llama-quantize", Path(folder, "f32.gguf"), path, "Q4_K_M"], check=True)
    peers, library = runpy.run_path(str(HERE / "../../reference/gguf_file.py")), tools / "../lib/libllama.so"
    torch = peers["torch"]
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    exact, batch = peers["load"](str(path), "float32"), torch.randint(32, (16, 16))
    for _ in range(64):
        batch = torch.cat([batch, exact(batch).logits[:, -1].softmax(-1).multinomial(1)], 1)
    truth, half = (m(batch).logits.float().log_softmax(-1) for m in (exact, peers["load"](str(path), "float16")))
    theirs = torch.stack([peers["score"](library, str(path), tuple(t[:16]), tuple(t[16:])) for t in batch.tolist()])
    want, rounded = (logprobs[:, 15:-1].gather(-1, batch[:, 16:, None])[..., 0] for logprobs in (truth, half))
    expected = {
        "Tokens": batch[0, :40].tolist(),
        "Logprobs": truth[0, 39].double().round(decimals=5).tolist(),
        "Errors": {"float16": (rounded - want).abs().mean().item(), "llama.cpp": (theirs - want).abs().mean().item()},
    }
    path.with_suffix(".json").write_text(json.dumps(expected) + "\n")


def write_vocabulary(name: str, family: str) -> Path:
    """Write one of the small trained tokenizers as a GGUF file."""
    spec = json.loads((TOKENIZERS / family / "tokenizer.json").read_text())
    ids = spec["model"]["vocab"] | {added["content"]: added["id"] for added in spec["added_tokens"]}
    tokens = [*sorted(ids, key=ids.get), "[PAD]1"]
    kinds = {added["content"]: 3 if added["special"] else 4 for added in spec["added_tokens"]} | {"[PAD]1": 5}
    kinds |= {f"<0x{byte:02X}>": 6 for byte in range(256)}
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in spec["model"]["merges"]]
    path = HERE / f"vocabulary-{name}.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name("Phi-3" if "ties" in name else name)
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.get(token, 1) for token in tokens])
    writer.add_bos_token_id(ids.get("<s>", ids.get("<|endoftext|>")))
    writer.add_eos_token_id(ids.get("</s>", ids.get("<|endoftext|>")))
    if name in PIECES:
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, 0) // (40 if "ties" in name else 1)) for token in tokens])
        writer.add_add_space_prefix("ties" not in name)
        writer.add_add_eos_token("ties" in name)
    elif name in MERGED_PIECES:
        writer.add_tokenizer_model(name)  # Gemma has no token with both a line break and something else.
        writer.add_token_merges([" ".join(m) for m in merges if "\n" not in "".join(m) or not "".join(m).strip("\n")])
        writer.add_add_space_prefix(False)
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(name)
        writer.add_token_merges([" ".join(merge) for merge in merges])
    if name == "llama-bpe":
        template = "{{ bos_token }}{% for m in messages %}[INST]{{ m.content }}{{ eos_token }}{% endfor %}"
        named = {"default": template, "tool_use": "tools: " + template}
        writer.add_chat_template([{"name": key, "template": text} for key, text in named.items()])
    finish(writer)
    return path


def write_vocabularies(tokenize: Path) -> None:
    """Record a checksum of llama.cpp's ids for each of the tokenizer's test texts."""
    texts = ["".join(p["s"] * p["n"] for p in parts) for parts in json.loads((TOKENIZERS / "texts.json").read_text())]
    sums: dict[str, list[str]] = {}
    for name, family in (VOCABULARIES | PIECES | MERGED_PIECES).items():
        command = [str(tokenize), "-m", str(write_vocabulary(name, family)), "--stdin", "--ids", "--no-escape"]
        for text in texts:
            # llama.cpp has an older Unicode, and for two patterns it takes every letter outside ASCII for both cases.
            if "\U00011de0" in text and name == "smollm" or not text.isascii() and name in ("tekken", "gpt-4o"):
                sums.setdefault(name, []).append("")
                continue
            ids = json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)
            sums.setdefault(name, []).append(f"{zlib.crc32(' '.join(map(str, ids)).encode()):08x}")
    (HERE / "ids.json").write_text(json.dumps(sums).replace("], ", "],\n ") + "\n")


def main() -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("tokenize", type=Path)
    parser.add_argument("parts", nargs="*", default=["types", "vocabularies", "mix", "families"])
    args = parser.parse_args()
    if "types" in args.parts:
        write_types()
    if "vocabularies" in args.parts:
        write_vocabularies(args.tokenize)
    if "mix" in args.parts:
        write_mix(args.tokenize.parent)
    if "families" in args.parts:
        write_families(args.source)


if __name__ == "__main__":
    main()
