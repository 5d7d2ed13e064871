"""Write mtp/: an MTP head for each tiny Qwen3.5, and the logits of its drafts.

Usage: python make_mtp.py   (needs torch and transformers 5)

transformers has no such head, so this wires its decoder layer and norms as vLLM's qwen3_5_mtp.py does. The head
learns most of one greedy answer by heart, so that a wrong input shows in its acceptance.
"""

import copy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

HERE = Path(__file__).parent
PROMPT, ANSWER, DEPTH = 50, 40, 3
MARGIN = 0.05  # between the two best logits: more than rounding KV moves them


class Head(torch.nn.Module):
    """Its parameters have the published names, without "mtp."."""

    def __init__(self, decoder: Any) -> None:
        """Start from the model's last layer, whose attention is far from uniform."""
        super().__init__()
        hidden, norm = decoder.config.hidden_size, type(decoder.norm)
        self.fc = torch.nn.Linear(2 * hidden, hidden, bias=False)
        self.layers = torch.nn.ModuleList([copy.deepcopy(decoder.layers[-1])])
        self.pre_fc_norm_embedding = norm(hidden, decoder.config.rms_norm_eps)
        self.pre_fc_norm_hidden = norm(hidden, decoder.config.rms_norm_eps)
        self.norm = copy.deepcopy(decoder.norm)
        for own in (self.pre_fc_norm_embedding, self.pre_fc_norm_hidden):
            torch.nn.init.normal_(own.weight, 0, 0.3)

    def forward(self, decoder: Any, tokens: torch.Tensor, hidden: torch.Tensor) -> Any:
        """Take each position's hidden state with the token after it."""
        parts = [self.pre_fc_norm_embedding(decoder.embed_tokens(tokens)), self.pre_fc_norm_hidden(hidden)]
        stream, length = self.fc(torch.cat(parts, -1)), tokens.shape[1]
        angles = decoder.rotary_emb(stream, torch.arange(length).expand(3, len(tokens), -1))
        mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
        return self.norm(self.layers[0](stream, position_embeddings=angles, attention_mask=mask))


def answer(model: Any) -> torch.Tensor:
    """Return a random prompt and its greedy answer: of several, the most varied that has no near tie."""
    tokens = torch.randint(model.config.vocab_size, (256, PROMPT))
    output = model.generate(
        tokens, max_new_tokens=ANSWER, do_sample=False, eos_token_id=None, output_logits=True,
        return_dict_in_generate=True,
    )  # fmt: skip
    best = torch.stack(output.logits).topk(2).values
    margins = (best[..., 0] - best[..., 1]).amin(0)
    variety = torch.tensor([len(set(each[PROMPT:])) for each in output.sequences.tolist()]) * (margins > MARGIN)
    print("the answer has", variety.max().item(), "distinct tokens")
    return torch.Tensor(output.sequences[variety.argmax()])


def drafts(model: Any, head: Head, tokens: torch.Tensor, hidden: torch.Tensor, depth: int) -> torch.Tensor:
    """Return the logits of the greedy draft after each token of the answer, as [token][depth][vocab]."""
    each, logits = torch.arange(ANSWER), []
    tokens = torch.cat([tokens[1:], tokens[:depth]]).repeat(ANSWER, 1)
    hidden = torch.cat([hidden[:-1], hidden[:depth]]).repeat(ANSWER, 1, 1)
    for ahead in range(depth):
        at = PROMPT - 1 + ahead + each
        output = head(model.model, tokens, hidden)[each, at]
        logits.append(model.lm_head(output))
        tokens = tokens.index_put((each, at + 1), logits[-1].argmax(-1))
        hidden = hidden.index_put((each, at + 1), output)
    return torch.stack(logits, 1)


def make(name: str) -> None:
    """Train a head, and score it as it is stored."""
    torch.manual_seed(0)
    options: dict[str, Any] = {"dtype": torch.float32, "attn_implementation": "eager"}
    model: Any = AutoModelForCausalLM.from_pretrained(HERE / "testdata" / name, **options).requires_grad_(False)
    tokens = answer(model)
    hidden = model.model(tokens[None], use_cache=False).last_hidden_state[0]
    head = Head(model.model).requires_grad_(True)
    optimiser, wanted = torch.optim.Adam(head.parameters(), 0.01), tokens[PROMPT + 1 :].unfold(0, 2, 1)
    learnt = [i for i in range(len(wanted)) if i % 7 != 3]
    for _ in range(60):
        logits = drafts(model, head, tokens, hidden, 2)[learnt]
        optimiser.zero_grad()
        torch.autograd.backward(torch.nn.functional.cross_entropy(logits.transpose(1, 2), wanted[learnt]))
        optimiser.step()

    stored = {f"mtp.{key}": value.bfloat16() for key, value in head.state_dict().items()}
    head.load_state_dict({key.removeprefix("mtp."): value for key, value in stored.items()})
    logits = drafts(model, head.requires_grad_(False), tokens, hidden, DEPTH)
    print("right, by depth:", (logits.argmax(-1)[:-DEPTH] == tokens[PROMPT + 1 :].unfold(0, DEPTH, 1)).float().mean(0))
    save_file(stored, HERE / "mtp" / f"{name}.safetensors", {"format": "pt"})
    save_file({"tokens": tokens.int(), "logits": logits}, HERE / "mtp" / f"{name}-expected.safetensors")


if __name__ == "__main__":
    for fixture in ("qwen3.5", "qwen3.5-moe"):
        make(fixture)
