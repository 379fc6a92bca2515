"""`onnxd serve` with all-MiniLM-L6-v2: what it adds to a call, its throughput, and its swaps."""

import argparse
import asyncio
import csv
import itertools
import json
import socket
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import numpy as np
import psutil
from safetensors.numpy import load_file, save_file

import onnxd
from harness import PEERS, Site, fetch, processor, wait_for
from onnxd.outbox.publish import ModelFolder

CLIENTS, SWAPS, ROUNDS = 16, 20, 3


def publish_two_versions(site, texts):
    """The second has other weights, so that an answer tells which version gave it."""
    fetch("sentence-transformers/all-MiniLM-L6-v2", folder := site.inbox / "model")
    (folder / "samples.txt").write_text("\n".join(texts), encoding="utf-8")
    site.run_once()
    weights = load_file(folder / "model.safetensors")
    for part in ("weight", "bias"):  # Every vector changes its sign.
        weights[f"encoder.layer.5.output.LayerNorm.{part}"] *= -1
    (folder / "model.safetensors").unlink()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    site.run_once()


def start(stack, command, folder):
    """Run the command with a free port as its last word, and return that port and the process."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log = stack.enter_context((folder / "server.log").open("a"))
    process = psutil.Popen([sys.executable, *command, str(port)], cwd=folder, stderr=log)
    stack.callback(process.kill)
    wait_for(lambda: any(link.status == "LISTEN" for link in process.net_connections()), 60)
    return port, process


@asynccontextmanager
async def connected(port):
    """A bare client on one connection, since it shares the cores with the server."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    async def embed(text):
        body = json.dumps({"model": "model", "input": text})
        writer.write(
            "POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().splitlines()
        headers = dict(line.split(": ", 1) for line in lines if line)
        content = await reader.readexactly(int(headers["content-length"]))
        return int(status.split()[1]), headers.get("x-model-version"), content

    yield embed
    writer.close()


async def measure_overhead(port, model, texts):
    """Blocks alternate, with a pause in which the other side's threads stop spinning."""
    direct, served = [], []
    async with connected(port) as embed:
        for first in range(0, len(texts), 20):
            for times in (direct, served):
                await asyncio.sleep(0.3)
                for text in texts[first : first + 20]:
                    began = time.perf_counter()
                    if times is direct:
                        model.embed(text)
                    else:
                        await embed(text)
                    times.append((time.perf_counter() - began) * 1000)
    added = np.median(np.subtract(served, direct))
    print(
        f"a lone call: {np.median(direct):.2f} ms direct, {np.median(served):.2f} ms served; "
        f"a text takes {added:.2f} ms longer"
    )


async def under_load(port, texts, until, record):
    """`record` gets each text's index and its reply, for as long as `until` runs."""

    async def client(number):
        async with connected(port) as embed:
            for index in itertools.cycle(range(number, len(texts), CLIENTS)):
                if ending.done():
                    return
                record(index, await embed(texts[index]))

    ending = asyncio.ensure_future(until)
    await asyncio.gather(ending, *map(client, range(CLIENTS)))


async def requests_per_second(port, texts):
    statuses, began = [], time.perf_counter()
    await under_load(port, texts, asyncio.sleep(4), lambda _, reply: statuses.append(reply[0]))
    return statuses.count(200) / (time.perf_counter() - began)


async def measure_throughput(port, peer_port, texts):
    rates = [
        [await requests_per_second(each, texts) for each in (port, peer_port)]
        for _ in range(ROUNDS + 1)
    ]
    ours, theirs = np.median(rates[1:], 0)
    print(
        f"{CLIENTS} clients: {ours:.0f} requests a second, and sentence-transformers "
        f"{theirs:.0f}: {ours / theirs:.1f}×"
    )


async def measure_swaps(site, port, server, texts):
    expected = {n: onnxd.load(site.outbox / "model" / n).embed(texts) for n in ("1", "2")}
    counts, answering, resident = Counter(), [None], []

    def record(index, reply):
        status, version, content = reply
        if status != 200:
            counts["failed"] += 1
            return
        vector, answering[0] = json.loads(content)["data"][0]["embedding"], version
        counts["right" if expected[version][index] @ vector > 0.98 else "from another version"] += 1

    async def swap():
        for number in itertools.islice(itertools.cycle([2, 1]), SWAPS):
            ModelFolder(site.outbox, "model").point_latest(number)
            while answering[0] != str(number):
                await asyncio.sleep(0.05)
            await asyncio.sleep(1)
            resident.append(server.memory_info().rss / 1e6)

    await under_load(port, texts, swap(), record)
    print(f"{SWAPS} swaps under that load: {dict(counts)}")
    print("resident MB after each:", " ".join(f"{megabytes:.0f}" for megabytes in resident))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="a .tsv with a text column")
    parser.add_argument("--keep", type=Path, help="a folder for the site, which a rerun reuses")
    arguments = parser.parse_args()
    with arguments.text.open(encoding="utf-8", newline="") as file:
        texts = [
            row["text"] for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        ]
    held_out, dropped = texts[: len(texts) // 3], texts[len(texts) // 3 :]
    print(processor())
    with ExitStack() as stack:
        site = Site(arguments.keep or Path(stack.enter_context(tempfile.TemporaryDirectory())), "")
        if not site.outbox.exists():
            publish_two_versions(site, dropped)
        ModelFolder(site.outbox, "model").point_latest(1)
        model = onnxd.load(site.outbox / "model/latest")
        print("the winner:", site.manifest("model")["artifacts"][model.provider]["variant"])
        port, server = start(stack, ["-m", "onnxd", "serve", "--port"], site.root)
        peer_port, _ = start(stack, [PEERS / "sentence_server.py", "inbox/model"], site.root)
        asyncio.run(measure_throughput(port, peer_port, held_out))
        asyncio.run(measure_overhead(port, model, held_out * 2))
        asyncio.run(measure_swaps(site, port, server, held_out))


main()
