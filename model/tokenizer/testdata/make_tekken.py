"""Write a small tekken.json with the vocabulary of the nemo fixture, and record what mistral-common does with it.

With no arguments it rewrites the fixture beside it. To compare a published file, such as those in mistral_common/data:

    python make_tekken.py --tekken FILE --out DIR --random 5000
    go test .. -run TekkenMatches -fixtures DIR
"""

import argparse
import base64
import json
import random
import re
import shutil
import zlib
from pathlib import Path
from typing import Any

from generate import NEMO, TEXTS, dumps, random_text, short, write_lines
from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

SPECIALS, UNUSED = 24, 10


def small_file() -> dict[str, Any]:
    """Like published ones, it has tokens past the model's vocabulary. Like older ones, it lists no special tokens."""
    merges = json.loads((Path(__file__).parent / "nemo/tokenizer.json").read_text(encoding="utf-8"))["model"]["merges"]
    byte_of = {char: byte for byte, char in bytes_to_unicode().items()}
    merged = [bytes(byte_of[char] for char in left + right) for left, right in merges]
    # No merge arrives at zqxj, and a pair that makes one of the runs may be cut in several places.
    tokens = list(dict.fromkeys([*(bytes([b]) for b in range(256)), b"zqxj", b"AAA", b"AA", b"AAAAA", *merged]))
    config = {"pattern": NEMO, "num_vocab_tokens": len(tokens), "version": "v7"}
    config |= {"default_vocab_size": SPECIALS + len(tokens) - UNUSED, "default_num_special_tokens": SPECIALS}
    vocab = [{"rank": i, "token_bytes": base64.b64encode(t).decode(), "token_str": None} for i, t in enumerate(tokens)]
    return {"config": config, "vocab": vocab}


def expect(tokenizer: Tekkenizer, specials: dict[str, int], text: str) -> list[str]:
    """Ids, and a checksum of their decoding without special tokens. mistral-common never looks for their names."""
    ids = [tokenizer.bos_id]
    for part in re.split(f"({'|'.join(map(re.escape, specials))})", text):
        ids += [specials[part]] if part in specials else tokenizer.encode(part, bos=False, eos=False)
    return [short(ids), f"{zlib.crc32(tokenizer.decode(ids, SpecialTokenPolicy.IGNORE).encode()):08x}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tekken", type=Path, help="a file to use in place of the small one")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    parser.add_argument("--random", type=int, default=40, help="how many random texts")
    args = parser.parse_args()
    path = args.out / "tekken" / "tekken.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    if args.tekken:
        shutil.copy(args.tekken, path)
    else:
        path.write_text(dumps(small_file()) + "\n", encoding="utf-8")
    tokenizer = Tekkenizer.from_file(path)
    specials = {tokenizer.id_to_piece(i): i for i in range(tokenizer.num_special_tokens)}
    rng = random.Random(0)
    texts = ["".join(s * min(n, 20) for s, n in text) for text in TEXTS] + ["".join(specials), "zqxj"]
    texts += [random_text(rng, wild=True) for _ in range(args.random)]
    write_lines(path.parent / "encode.json", [[text, *expect(tokenizer, specials, text)] for text in texts])


if __name__ == "__main__":
    main()
