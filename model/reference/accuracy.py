"""Hold a running nearkv to the accuracy bar of docs/performance.md.

For each dtype, offload ratio and number of workers, this starts a server, samples
from 16 concurrent requests of mixed lengths at temperature 1, and compares the
log-probabilities with transformers scoring the same tokens in float32. For a quantised
checkpoint, transformers gets the weights from dequantise.py. With experts, a token at which
rounding may have changed a router's choice is counted apart, and those must stay under 1%.
"""

import argparse
import contextlib
import functools
import inspect
import itertools
import json
import random
import re
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from dequantise import dequantise, load_dequantised, read_quantisation
from safetensors import safe_open
from torch.overrides import TorchFunctionMode
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    DynamicCache,
    FineGrainedFP8Config,
)
from transformers.utils import cached_file
from transformers.utils.quantization_config import Mxfp4Config

REQUESTS = 16
MEAN_LIMIT, WORST_LIMIT = 0.005, 0.05  # for float32
# A router is near a tie if the last expert that it chose has a score this close to the next one's.
NEAR_TIE, FLIPPED_LIMIT = 0.01, 0.01
KV_DTYPES = {"float16": torch.float16, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))

Tokens = tuple[int, ...]
Scales = dict[tuple[int, str], torch.Tensor]  # by layer, and "k" or "v"


@dataclass(frozen=True)
class Answer:
    """What the server sampled for one prompt."""

    prompt: Tokens
    output: Tokens
    logprobs: list[float]
    cached: int  # tokens of the prompt


@dataclass(frozen=True)
class Rounding:
    """How transformers computes."""

    dtype: str
    kv_dtype: str | None = None
    same_experts: bool = False  # each token takes the experts that it does without rounding


EXACT = Rounding("float32")


@dataclass(frozen=True)
class Scored:
    """What transformers makes of an answer. Only an exact pass over a model with experts looks at the routers."""

    logprobs: torch.Tensor  # [output token]
    choices: list[torch.Tensor]  # [layer][position][expert]
    near_tie: torch.Tensor  # [output token], in any layer at the position that predicts it


class HeldChoices(TorchFunctionMode):
    """Answers each router's topk with experts that were chosen before."""

    def __init__(self, choices: list[torch.Tensor]) -> None:
        """Take each layer's."""
        super().__init__()
        self.left = list(choices)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Pass every other function on."""
        if func not in (torch.topk, torch.Tensor.topk):
            return func(*args, **kwargs or {})
        experts = self.left.pop(0)
        return args[0].gather(-1, experts), experts


class RoundingCache(DynamicCache):
    """Rounds what attention reads: every family passes it through here, after RoPE."""

    def __init__(self, kv_dtype: torch.dtype, scales: Scales, config: Any) -> None:
        """Take the format, the scales that are not 1, and the text model's configuration."""
        recurrent = "linear_attention" in (getattr(config, "layer_types", None) or ())
        super().__init__(config=config if recurrent else None)
        self.kv_dtype, self.scales = kv_dtype, scales

    def rounded(self, x: torch.Tensor, scale: torch.Tensor | float) -> torch.Tensor:
        """Return x as it would be read back. Torch does not saturate by itself."""
        largest = torch.finfo(self.kv_dtype).max
        return ((x.float() / scale).clamp(-largest, largest).to(self.kv_dtype).float() * scale).to(x.dtype)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        """Store keys and values as the format would."""
        key_scale = self.scales.get((layer_idx, "k"), 1.0)
        value_scale = self.scales.get((layer_idx, "v"), key_scale)
        keys, values = self.rounded(key_states, key_scale), self.rounded(value_states, value_scale)
        return super().update(keys, values, layer_idx, *args, **kwargs)


@dataclass(frozen=True)
class Reference:
    """The checkpoint that transformers scores with, and the device that it runs on."""

    model: str
    device: str
    fp8_at_load: bool = False
    libllama: Path | None = None  # for a GGUF file, llama.cpp is the peer


def folder_of(reference: Reference) -> Path:
    """Return the folder that has a model's config.json."""
    return Path(str(cached_file(reference.model, "config.json"))).parent


@functools.cache
def expand(reference: Reference) -> tuple[Path, dict[str, torch.Tensor]]:
    """Return a quantised checkpoint's folder, which the server has filled, and its weights as its library sees them."""
    folder = folder_of(reference)
    return folder, dequantise(folder, reference.fp8_at_load)


def load_wrapped(reference: Reference, dtype: str) -> Any:
    """Load a text model with its vision wrapper. transformers itself expands FP8."""
    method = read_quantisation(folder_of(reference)).get("quant_method")
    if reference.fp8_at_load or method not in (None, "fp8"):
        raise SystemExit("for a model in a vision wrapper, this script takes only 16 bits, or FP8 as published")
    options = {"quantization_config": FineGrainedFP8Config(dequantize=True)} if method else {}
    return AutoModelForImageTextToText.from_pretrained(reference.model, dtype=dtype, **options)


@functools.cache
def load(reference: Reference, dtype: str) -> Any:
    """Load afresh for each dtype: a cast would round the rotary frequencies too, which loading does not."""
    if reference.model.endswith(".gguf"):
        import gguf_file

        return gguf_file.load(reference.model, dtype).to(reference.device)
    if read_quantisation(folder_of(reference)).get("quant_method") == "mxfp4":
        expanded = Mxfp4Config(dequantize=True)
        model: Any = AutoModelForCausalLM.from_pretrained(reference.model, dtype=dtype, quantization_config=expanded)
        for layer in model.model.layers:  # It expands them to bfloat16, whatever the dtype.
            layer.mlp.experts.to(getattr(torch, dtype))
        return model.to(reference.device)
    if hasattr(AutoConfig.from_pretrained(reference.model), "text_config"):
        return load_wrapped(reference, dtype).to(reference.device)
    if reference.fp8_at_load or read_quantisation(folder_of(reference)):
        return load_dequantised(*expand(reference), dtype).to(reference.device)
    return AutoModelForCausalLM.from_pretrained(reference.model, dtype=dtype).to(reference.device)


@functools.cache
def load_scales(reference: Reference) -> Scales:
    """Return the k_scale, v_scale and kv_scale tensors of a model in a folder."""
    scales: Scales = {}
    for path in Path(reference.model).glob("*.safetensors"):
        with safe_open(path, "pt", reference.device) as file:
            for name in file.keys():  # noqa: SIM118
                if match := re.search(r"\.(\d+)\..*\b([kv])v?_scale$", name):
                    scales[int(match[1]), match[2]] = file.get_tensor(name).float().reshape(-1, 1, 1)
    return scales


@functools.cache
@torch.inference_mode()
def forward(reference: Reference, rounding: Rounding, prompt: Tokens, output: Tokens) -> Scored:
    """Return what transformers makes of the output tokens, each given all the tokens before it."""
    network, kv_dtype, cache = load(reference, rounding.dtype), rounding.kv_dtype, None
    if kv_dtype:
        scales = {} if kv_dtype == "float16" else load_scales(reference)
        cache = RoundingCache(KV_DTYPES[kv_dtype], scales, network.config.get_text_config())
    tokens = torch.tensor([prompt + output[:-1]], device=reference.device)
    # The argument's name depends on the version, and a wrong one would be ignored.
    name = "cache" if "cache" in inspect.signature(network.forward).parameters else "past_key_values"
    options: dict[str, Any] = {name: cache, "use_cache": bool(kv_dtype), "logits_to_keep": len(output)}
    text = network.config.get_text_config()
    chosen = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 0
    if chosen and rounding == EXACT:
        options["output_router_logits"] = True
    held = forward(reference, EXACT, prompt, output).choices if rounding.same_experts else []
    with HeldChoices(held) if held else contextlib.nullcontext() as mode:
        result = network(tokens, **options)
    if mode and mode.left:
        raise SystemExit("this version of transformers chooses experts without topk: update HeldChoices")
    if cache is not None and cache.get_seq_length() != tokens.shape[1]:
        raise SystemExit("this version of transformers bypassed the cache: update RoundingCache")
    logprobs = result.logits[0].float().log_softmax(-1)[range(len(output)), list(output)].cpu()
    if "output_router_logits" not in options:
        return Scored(logprobs, [], torch.zeros(len(output), dtype=torch.bool))
    scores, experts = torch.stack(result.router_logits).sort(descending=True)
    if text.model_type == "gemma4_text":  # which records probabilities
        scores = scores.log()
    margins = scores[:, -len(output) :, chosen - 1 : chosen + 1].diff().abs()
    return Scored(logprobs, list(experts[..., :chosen]), (margins < NEAR_TIE).any(-1).any(0).cpu())


@contextlib.contextmanager
def serve(command: list[str]) -> Iterator[str]:
    """Run a server, and yield its URL."""
    with subprocess.Popen([*command, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            urls = (match[0] for line in server.stdout or () if (match := re.search(r"http://[\d.]+:\d+", line)))
            yield next(urls, None) or sys.exit(f"{command} did not start")
        finally:
            server.terminate()


def sample(url: str, index: int, prompt: Tokens, tokens: int) -> Answer:
    """Ask for so many tokens."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 1, "seed": index, "logprobs": 0}
    body |= {"ignore_eos": True, "return_token_ids": True}
    headers = {"Content-Type": "application/json"}
    with LOOPBACK.open(urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)) as reply:
        answer = json.load(reply)
    choice, cached = answer["choices"][0], answer["usage"]["prompt_tokens_details"]["cached_tokens"]
    return Answer(prompt, tuple(choice["token_ids"]), choice["logprobs"]["token_logprobs"], cached)


def sample_all(url: str, prompts: list[Tokens], warm: bool) -> list[Answer]:
    """Ask for all at once, and for over 1,000 tokens in all. If warm, the server has seen the prompts before."""
    count = len(prompts)
    lengths = [40 + 4 * index for index in range(count)] if count == REQUESTS else [1000] * count
    ask = functools.partial(sample, url)
    with ThreadPoolExecutor(count) as pool:
        if warm:
            list(pool.map(ask, range(count), prompts, [1] * count))
        return list(pool.map(ask, range(count), prompts, lengths))


def observe(url: str) -> tuple[str, str, float, set[str]]:
    """Return the server's device, its dtype, the share of decode attention on workers, and the strategies that ran."""
    with LOOPBACK.open(f"{url}/metrics") as reply:
        metrics = reply.read().decode()
    info = dict(re.findall(r'(\w+)="([^"]*)"', re.findall(r"nearkv_device_info\{.*", metrics)[0]))
    counts = dict(re.findall(r'nearkv_attention_tokens_total\{.*place="(\w+)".*\} (\S+)', metrics))
    share = float(counts["worker"]) / (float(counts["worker"]) + float(counts["device"]))
    return info["name"], info["dtype"], share, set(re.findall(r'nearkv_steps_total\{strategy="(.*)"\} [1-9]', metrics))


def accepted_tokens(url: str) -> float:
    """Return how many tokens of drafts the server has accepted."""
    with LOOPBACK.open(f"{url}/metrics") as reply:
        metrics = reply.read().decode()
    return sum(map(float, re.findall(r"vllm:spec_decode_num_accepted_tokens_total\{.*\} (\S+)", metrics)))


def judge(reference: Reference, dtype: str, kv_dtype: str, answers: list[Answer]) -> tuple[bool, str]:
    """Return whether the answers meet the bar, and the figures."""

    def errors(logprobs: torch.Tensor) -> torch.Tensor:
        return (logprobs - torch.cat([scored.logprobs for scored in truth])).abs()

    def own_errors(rounding: Rounding) -> torch.Tensor:
        return errors(torch.cat([forward(reference, rounding, a.prompt, a.output).logprobs for a in answers]))

    truth = [forward(reference, EXACT, a.prompt, a.output) for a in answers]
    error = errors(torch.tensor([p for a in answers for p in a.logprobs]))
    rounds_kv = dtype == "float32" or kv_dtype != "float16"
    # A changed expert is counted apart, so it must not widen the limits too.
    same_experts = bool(truth[0].choices) and (dtype, kv_dtype) == ("float32", "float16")
    if reference.libllama and not rounds_kv:
        import gguf_file

        theirs = torch.cat([gguf_file.score(reference.libllama, reference.model, a.prompt, a.output) for a in answers])
        peer, whose = errors(theirs), "llama.cpp's"
    else:
        peer, whose = own_errors(Rounding(dtype, kv_dtype if rounds_kv else None, same_experts)), "transformers'"
    if dtype == "float16" and not peer.isfinite().all():  # as with Gemma
        peer = own_errors(Rounding("bfloat16", kv_dtype if rounds_kv else None))
        whose = "transformers overflows in float16, and in bfloat16 has as its"
    if kv_dtype != "float16":
        # Both errors are nearly all the format's, and a number near a tie rounds either way, so they differ by chance.
        chance = 2 * (error - peer).std().item() / len(error) ** 0.5
        mean_limit, worst_limit = peer.mean().item() + chance, float("inf")
    elif dtype == "float32":
        mean_limit, worst_limit = max(MEAN_LIMIT, 2 * peer.mean().item()), max(WORST_LIMIT, 2 * peer.max().item())
    else:
        mean_limit, worst_limit = peer.mean().item(), float("inf")
    flipped = (error > worst_limit) & torch.cat([scored.near_tie for scored in truth])
    count, rest = len(error), error[~flipped]
    passed = count >= 1000 and rest.mean().item() <= mean_limit and rest.max().item() <= worst_limit
    passed &= flipped.sum().item() < FLIPPED_LIMIT * count
    figures = (
        f"{count} tokens, mean {rest.mean():.5f} (limit {mean_limit:.5f}), "
        f"worst {rest.max():.4f} (limit {worst_limit:.4f}); {whose} own: {peer.mean():.5f}, {peer.max():.4f}"
    )
    if same_experts:
        free = own_errors(Rounding(dtype, kv_dtype))
        figures += (
            f" with float32's experts; {flipped.sum()} apart at a near tie (limit {FLIPPED_LIMIT:.0%}); "
            f"with none apart: {summarise(error, worst_limit)}; transformers' own: {summarise(free, worst_limit)}"
        )
    return passed, figures


def summarise(error: torch.Tensor, limit: float) -> str:
    """Return the mean, the worst, and how many are beyond a limit."""
    return f"{error.mean():.5f}, {error.max():.4f}, {(error > limit).sum()} beyond the limit"


def make_prompts(model: str, at_random: bool, long: int | None, short: bool) -> list[Tokens]:
    """Return prompts of 3 to 678 tokens, or short ones, or else one long one."""
    source = {"pretrained_model_name_or_path": model}
    if model.endswith(".gguf"):
        source = {"pretrained_model_name_or_path": str(Path(model).parent), "gguf_file": Path(model).name}
    if at_random:
        vocab = AutoConfig.from_pretrained(**source).get_text_config().vocab_size
        text = random.Random(0).choices(range(vocab), k=long or 2048)
    else:
        root = Path(__file__).parents[2]
        files = [root / "LICENSE", *(sorted(root.glob("docs/*.md")) if long else ())]
        text = AutoTokenizer.from_pretrained(**source).encode(" ".join(w for f in files for w in f.read_text().split()))
    if long:
        return [tuple(itertools.islice(itertools.cycle(text), long))]
    return [tuple(text[70 * i :][: 3 + (2 * i if short else i**3 // 5)]) for i in range(REQUESTS)]


def main() -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nearkv", help="the program")
    parser.add_argument("model", help="a Hugging Face id, a folder, or a GGUF file (which needs gguf and accelerate)")
    parser.add_argument("--libllama", type=Path, metavar="FILE", help="hold a GGUF file to this llama.cpp's error")
    parser.add_argument(
        "--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto runs float32 on the CPU device"
    )
    parser.add_argument("--dtypes", nargs="+", help="default: float32 and auto; on cuda, only auto")
    parser.add_argument("--kv-cache-dtype", choices=KV_DTYPES, default="float16")
    parser.add_argument("--quantization", choices=["fp8"], help="quantise a 16-bit checkpoint at load")
    parser.add_argument("--cpu-moe", action="store_true", help="run the experts on the host")
    parser.add_argument("--speculative-config", metavar="JSON", help="as for the server; some draft must be accepted")
    parser.add_argument("--ratios", nargs="+", default=["0", "0.5", "1"])
    parser.add_argument("--workers", nargs="+", default=["1", "2"])
    parser.add_argument("--strategies", nargs="+", help="run these, with a tight device pool, instead of the ratios")
    parser.add_argument("--device-kv-tokens", help="default: 1024 with --strategies, and otherwise the server's")
    parser.add_argument("--warm", action="store_true", help="answer from the prefix cache")
    parser.add_argument("--long", type=int, metavar="TOKENS", help="one prompt of this length, instead of 16")
    parser.add_argument("--short", action="store_true", help="prompts of 3 to 33 tokens, for a slow machine")
    parser.add_argument("--random-prompts", action="store_true", help="for a model without a tokenizer")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write each run here, as it ends")
    args = parser.parse_args()
    if args.json and args.json.is_file() and args.json.stat().st_size:
        parser.error(f"--json {args.json} exists: name another file")

    dtypes = args.dtypes or (["auto"] if args.device == "cuda" else ["float32", "auto"])
    # Many a GPU's host is very slow at 16-bit arithmetic.
    scorer = "cuda" if args.device == "cuda" and torch.cuda.is_available() else "cpu"
    reference = Reference(args.model, scorer, bool(args.quantization), args.libllama)
    prompts = make_prompts(args.model, args.random_prompts, args.long, args.short)
    pool = args.device_kv_tokens or ("1024" if args.strategies else None)
    runs: list[dict[str, Any]] = []
    placements = [("auto", s) for s in args.strategies] if args.strategies else [(r, "auto") for r in args.ratios]
    for dtype, (ratio, strategy), workers in itertools.product(dtypes, placements, args.workers):
        device = "cpu" if (args.device, dtype) == ("auto", "float32") else args.device
        flags = ["--device", device, "--dtype", dtype, "--offload-ratio", ratio, "--workers", workers]
        flags += ["--strategy", strategy] if args.strategies else []
        flags += ["--kv-cache-dtype", args.kv_cache_dtype] if args.kv_cache_dtype != "float16" else []
        flags += ["--quantization", args.quantization] if args.quantization else []
        flags += ["--cpu-moe"] if args.cpu_moe else []
        flags += ["--device-kv-tokens", pool] if pool else []
        flags += ["--speculative-config", args.speculative_config] if args.speculative_config else []
        with serve([args.nearkv, "serve", args.model, *flags]) as url:
            answers = sample_all(url, prompts, args.warm)
            name, served, share, strategies = observe(url)
            accepted = accepted_tokens(url)
        # The bar is that of the dtype that ran: a T4 runs a bfloat16 checkpoint in float16.
        passed, figures = judge(reference, served, args.kv_cache_dtype, answers)
        passed &= ratio == "auto" or abs(share - float(ratio)) <= (0.2 if 0 < float(ratio) < 1 else 0)
        passed &= strategy == "auto" or strategy in strategies
        if args.speculative_config not in {None, "none"}:
            passed, figures = passed and accepted > 0, f"{accepted:.0f} draft tokens accepted, {figures}"
        if args.warm:
            cached = sum(a.cached for a in answers) / sum(map(len, prompts))
            passed, figures = passed and cached > 0.5, f"cached {cached:.2f}, {figures}"
        verdict = "ok" if passed else "FAILED"
        print(f"{verdict}: {' '.join(flags)}: {served}, offloaded {share:.2f}, {figures}", flush=True)
        run = {"passed": passed, "device": name, "dtype": served, "offload_ratio": ratio, "workers": workers}
        runs.append(run | {"kv_cache_dtype": args.kv_cache_dtype, "offloaded": share, "figures": figures})
        if args.json:
            report = {"format_version": 1, "transformers_device": reference.device, "runs": runs}
            args.json.write_text(json.dumps(report, indent=2) + "\n")
    sys.exit(not all(run["passed"] for run in runs))


if __name__ == "__main__":
    main()
