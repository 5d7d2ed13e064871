"""`nearkv serve`, timed from a client that does nothing but note arrivals until the streams end."""

import contextlib
import json
import re
import secrets
import selectors
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import machine
import numpy

Tokens = tuple[int, ...]

SILENCE_LIMIT_S = 600
IDLE_LIMIT = 0.02  # of one core, for nearkv while a peer runs
LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Answer:
    """One stream's output."""

    tokens: Tokens
    arrivals_s: list[float]  # [token], since the requests were sent
    cached_tokens: int


def parse(reads: list[tuple[float, bytes]], expected_tokens: int) -> Answer:
    """Turn a stream's reads into tokens, each with the time at which its event was complete."""
    tokens, arrivals, cached, rest = list[int](), list[float](), 0, b""
    for arrival, data in reads:
        *lines, rest = (rest + data).split(b"\n")
        for event in (json.loads(line[6:]) for line in lines if line.startswith(b"data: {")):
            for choice in event.get("choices", ()):
                tokens += choice["token_ids"]
                arrivals += [arrival] * len(choice["token_ids"])
            if event.get("usage"):
                cached = event["usage"]["prompt_tokens_details"]["cached_tokens"]
    if len(tokens) != expected_tokens:
        reply = b"".join(data for _, data in reads)[-500:].decode(errors="replace")
        raise SystemExit(f"nearkv sent {len(tokens)} tokens instead of {expected_tokens}: {reply}")
    return Answer(tuple(tokens), arrivals, cached)


def joint_rate(answers: list[Answer]) -> float:
    """Return tokens/s over the interval in which every stream decodes. A step that straddles an end counts in part."""
    start, end = max(a.arrivals_s[0] for a in answers), min(a.arrivals_s[-1] for a in answers)
    counts = [numpy.interp([start, end], a.arrivals_s, range(len(a.tokens))) for a in answers]
    tokens = float(sum(last - first for first, last in counts))
    if tokens < sum(len(a.tokens) for a in answers) / 2:
        raise SystemExit("nearkv's streams decoded together for under half of their tokens: is its KV pool too small?")
    return tokens / (end - start)


@dataclass(frozen=True)
class Server:
    """A running server."""

    pid: int
    port: int

    def complete(self, prompts: list[Tokens], tokens: int, salt: str) -> list[Answer]:
        """Stream so many greedy tokens for all prompts at once."""
        options = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "cache_salt": salt}
        options |= {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
        bodies = [json.dumps(options | {"prompt": prompt}).encode() for prompt in prompts]
        # A reply to HTTP/1.0 is not chunked, and ends with the connection.
        head = b"POST /v1/completions HTTP/1.0\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
        reads: list[list[tuple[float, bytes]]] = [[] for _ in prompts]
        with machine.unpinned(), contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
            sockets = [stack.enter_context(socket.create_connection(("127.0.0.1", self.port))) for _ in prompts]
            start = time.perf_counter()
            for index, body in enumerate(bodies):
                sockets[index].sendall(head + b"Content-Length: %d\r\n\r\n" % len(body) + body)
                selector.register(sockets[index], selectors.EVENT_READ, index)
            while selector.get_map():
                ready = selector.select(SILENCE_LIMIT_S)
                if not ready:
                    raise SystemExit(f"nearkv sent nothing for {SILENCE_LIMIT_S} s")
                for key, _ in ready:
                    if data := sockets[key.data].recv(1 << 16):
                        reads[key.data].append((time.perf_counter() - start, data))
                    else:
                        selector.unregister(key.fileobj)
        return [parse(stream, tokens) for stream in reads]

    def prefill(self, prompt: Tokens) -> tuple[float, Tokens]:
        """Return tokens/s from the request to its first token, and that token."""
        (answer,) = self.complete([prompt], 1, salt=secrets.token_hex(16))
        if answer.cached_tokens:
            raise SystemExit(f"nearkv took {answer.cached_tokens} tokens of a timed prefill from its cache")
        return len(prompt) / answer.arrivals_s[0], answer.tokens

    def decode_all(self, prompts: list[Tokens], tokens: int) -> tuple[float, list[Tokens]]:
        """Return tokens/s, and each stream's output. Prompts that it has had before start together."""
        answers = self.complete(prompts, tokens, salt="decode")
        return joint_rate(answers), [answer.tokens for answer in answers]

    def decode(self, prompts: list[Tokens], tokens: int) -> tuple[float, Tokens]:
        """Return tokens/s, and the last stream's output."""
        rate, outputs = self.decode_all(prompts, tokens)
        return rate, outputs[-1]

    def tokenize(self, text: str) -> Tokens:
        """Return a text's tokens."""
        body, headers = json.dumps({"prompt": text}).encode(), {"Content-Type": "application/json"}
        with LOOPBACK.open(urllib.request.Request(f"http://127.0.0.1:{self.port}/tokenize", body, headers)) as reply:
            return tuple(json.load(reply)["tokens"])

    def warm(self, prompts: list[Tokens]) -> None:
        """Put prompts in the prefix cache, for decode."""
        self.complete(prompts, 1, salt="decode")

    def describe(self) -> dict[str, Any]:
        """Return the device, the KV pools, and the share of decode attention that workers have done."""
        with LOOPBACK.open(f"http://127.0.0.1:{self.port}/metrics") as reply:
            metrics = reply.read().decode()

        def by_place(metric: str) -> dict[str, float]:
            samples = re.findall(metric + r'\{.*place="(\w+)".*\} (\S+)', metrics)
            return {place: sum(float(n) for at, n in samples if at == place) for place in ("device", "worker")}

        page_tokens = int(re.findall(r'block_size="(\d+)"', metrics)[0])
        attended = by_place("nearkv_attention_tokens_total")
        return {
            "device": re.findall(r'nearkv_device_info\{.*\bname="([^"]*)"', metrics)[0],
            "kv_pool_tokens": {place: int(n) * page_tokens for place, n in by_place("nearkv_kv_pages").items()},
            "offloaded": attended["worker"] / sum(attended.values()),
        }


def check_idle(share: float) -> float:
    """Return the share of a core that nearkv used while its peers ran, unless that spoils their times."""
    if share > IDLE_LIMIT:
        raise SystemExit(f"nearkv used {share:.0%} of a core while its peers ran, and the limit is {IDLE_LIMIT:.0%}")
    return share


@contextlib.contextmanager
def serve(nearkv: str, model: str, *flags: str, isa: str = "native") -> Iterator[Server]:
    """Run a server with the defaults of a host that has no GPU, but without drafts, which no peer is given."""
    command = [nearkv, "serve", model, "--port=0", "--device=cpu", "--speculative-config=none", *flags]
    environment = {name: value for name, value in machine.NEARKV_ENVIRONMENT.items() if not name.endswith("_API_KEY")}
    environment |= {} if isa == "native" else {"NEARKV_ISA": isa}
    with machine.unpinned():
        process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
    with process:
        try:
            for line in process.stdout or ():
                if address := re.search(r"http://[\d.]+:(\d+)", line):
                    yield Server(process.pid, int(address[1]))
                    return
            raise SystemExit(f"{' '.join(command)} did not start")
        finally:
            process.terminate()
