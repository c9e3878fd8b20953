"""Threads and streams share a model, with changing shapes. Its bits and its memory must stay as they were."""

import contextlib
import gc
import hashlib
import random
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import neve
from tests.support.decoding import counted_steps, decoded_logits

pytest.importorskip("transformers")

from tests.transformers import families

pytestmark = [pytest.mark.gpu, pytest.mark.no_memcheck]

THREADS, WARMING_ROUNDS, LEAST_ROUNDS = 4, 2, 4
# These reach the cluster kernel and the decode kernel, fused and separate products, and short and chunked recurrences.
BATCHES, PROMPTS = (1, 2, 3, 5, 9, 16, 17, 40), (2, 15, 33, 130, 700)


def draw_requests(count):
    draws = random.Random(0)
    for index in range(count):
        batch, prompt = BATCHES[index % len(BATCHES)], PROMPTS[index % len(PROMPTS)]
        tokens = torch.randint(5, 200, (batch, prompt + draws.randint(4, 12)))
        yield tokens, prompt, [0] + [draws.randrange(prompt) for _ in range(batch - 1)]


def digest(model, request):
    logits = decoded_logits(model, *request)
    assert logits.isfinite().all()
    return hashlib.sha256(logits.numpy()).digest()


def memory():
    """The bytes in tensors, those that torch holds on the GPU, and the most that the process has had on the host."""
    gc.collect()
    host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), host


@pytest.mark.parametrize(("model_type", "format"), [("llama", "int4"), ("qwen3_moe", "fp8"), ("qwen3_5_moe", None)])
def test_bits_and_memory_stay_the_same(model_type, format, pytestconfig):
    seconds = pytestconfig.getoption("soak_seconds")
    model = families.in_bfloat16(families.build(model_type), "cuda")
    if format:
        neve.nn.quantize_model(model, format)
    neve.transformers.accelerate(model)
    requests = [(request, digest(model, request)) for request in draw_requests(40 if seconds else 5)]
    streams = [torch.cuda.default_stream(), *(torch.cuda.Stream() for _ in range(THREADS - 1))]

    def serve(index):
        with torch.cuda.stream(streams[index]):
            for request, alone in random.Random(index).sample(requests, len(requests)):
                assert digest(model, request) == alone, (request[0].shape, index)
            # Drawing random numbers must work while another thread records a graph.
            model.generate(requests[0][0][0].cuda(), max_new_tokens=4, do_sample=True)

    after_rounds, end = [], time.monotonic() + seconds
    with counted_steps() as steps, contextlib.ExitStack() as stack:
        # A thread keeps its stream, as cuBLAS has scratch for each pair of those.
        threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in streams]
        while len(after_rounds) < LEAST_ROUNDS or time.monotonic() < end:
            for future in [thread.submit(serve, index) for index, thread in enumerate(threads)]:
                future.result()
            after_rounds.append(memory())
    print(f"{len(after_rounds) * THREADS * len(requests)} requests, {dict(steps)}; memory by round: {after_rounds}")
    assert set(steps) == {"recorded", "replayed"}
    allocated, reserved, host = zip(*after_rounds[WARMING_ROUNDS - 1 :], strict=True)
    assert len(set(allocated)) == len(set(reserved)) == 1
    assert host[-1] <= 1.02 * host[0]
