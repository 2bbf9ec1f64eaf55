"""Cached tokens and latency of a real prefix cache, llama-server, for a client that shuffles its tools.

python -m tests.benchmarks.llama MODEL.gguf
"""

import argparse
import io
import random
import shutil
import sys
import time
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from statistics import median
from typing import NamedTuple

import httpx
from rich.console import Console
from rich.table import Table

from tests.support.servers import HOST, serve_command, wait_until

GATEWAYS = {
    "without": ["--factory", "tests.benchmarks.llama:gateway_without_middleware"],
    "with": ["examples.fastapi_gateway:app"],
}
SUBJECTS = ["customer", "invoice", "order", "parcel", "product", "refund", "supplier", "ticket"]

# Some models' own templates leave the tools out. This one puts them first, as hosted models do.
TEMPLATE = (
    "<|im_start|>system\n{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}<|im_end|>\n"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Sample(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    seconds: float


def gateway_without_middleware():
    from examples.fastapi_gateway import app

    app.user_middleware.clear()
    return app


@contextmanager
def serve_arm(model, gateway):
    """Each arm has a llama-server of its own, so that neither reads or evicts the other's cache."""
    llama = ["llama-server", "--model", model, "--host", HOST, "--port", "{port}", "--offline", "--ctx-size", 4096]
    llama += ["--parallel", 1, "--cache-ram", 0, "--jinja", "--chat-template", TEMPLATE]
    uvicorn = [sys.executable, "-m", "uvicorn", "--host", HOST, "--port", "{port}", *gateway]
    with (
        serve_command(llama) as upstream,
        serve_command(uvicorn, env={"UPSTREAM_URL": upstream}) as url,
        httpx.Client(base_url=url, timeout=600, trust_env=False) as client,
    ):
        wait_until(lambda: client.get(f"{upstream}/health").is_success, timeout=600)
        yield client


def tool(subject):
    number = {"type": "integer", "description": f"The number of the {subject}."}
    function = {
        "name": f"find_{subject}",
        "description": f"Look up one {subject} and return its current state.",
        "parameters": {"type": "object", "properties": {"number": number}, "required": ["number"]},
    }
    return {"type": "function", "function": function}


def request(rng):
    question = f"What is the state of {rng.choice(SUBJECTS)} {rng.randrange(1000)}?"
    return {
        "model": "local",
        "max_tokens": 1,
        "tools": [tool(subject) for subject in rng.sample(SUBJECTS, len(SUBJECTS))],
        "messages": [{"role": "user", "content": question}],
    }


def send(client, body):
    start = time.perf_counter()
    usage = client.post("/v1/chat/completions", json=body).raise_for_status().json()["usage"]
    return Sample(usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], time.perf_counter() - start)


def measure(model, count):
    """Both arms get the same requests and take turns to go first. The first request only fills the cache."""
    rng, samples = random.Random(0), {arm: [] for arm in GATEWAYS}
    with ExitStack() as stack:
        arms = [(arm, stack.enter_context(serve_arm(model, gateway))) for arm, gateway in GATEWAYS.items()]
        for _ in range(1 + count):
            body = request(rng)
            for arm, client in arms:
                samples[arm].append(send(client, body))
            arms.reverse()
    return {arm: taken[1:] for arm, taken in samples.items()}


def spread(values, spec):
    return f"{median(values):{spec}} ({min(values):{spec}} to {max(values):{spec}})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="any GGUF model")
    parser.add_argument("--requests", type=int, default=10, help="measured in each arm (default: %(default)s)")
    arguments = parser.parse_args()
    if not arguments.model.is_file():
        parser.error(f"{arguments.model} is not a file")
    if arguments.requests < 1:
        parser.error("--requests must be 1 or more")
    if not shutil.which("llama-server"):
        parser.error("llama-server is not on PATH: install llama.cpp")

    try:
        with redirect_stdout(io.StringIO()) as server_logs:
            samples = measure(arguments.model.resolve(), arguments.requests)
    except Exception:
        print(server_logs.getvalue(), file=sys.stderr)
        raise
    caption = f"Median (range) of {arguments.requests} requests"
    table = Table("Middleware", "Prompt tokens", "Cached tokens", "Latency, s", caption=caption)
    for arm, taken in samples.items():
        prompt, cached, seconds = zip(*taken, strict=True)
        table.add_row(arm, spread(prompt, ".0f"), spread(cached, ".0f"), spread(seconds, ".2f"))
    Console().print(table)


if __name__ == "__main__":
    main()
