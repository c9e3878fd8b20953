"""usage: generate.py JOB ANSWERS. Runs in an engine's own environment, and knows nothing of neve."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from http_server import started

_CHUNK, _REQUESTS, _CACHED_TOKENS = 256, 8, 16384


def with_sglang(model, backend, draft, tree, dtype, cache_dtype, is_hybrid, over_http, rounds, new_tokens):
    import sglang

    speculation = {
        "speculative_algorithm": "EAGLE", "speculative_draft_model_path": draft, "speculative_num_steps": 3,
        "speculative_eagle_topk": 4 if tree else 1, "speculative_num_draft_tokens": 8 if tree else 4,
    }  # fmt: skip
    # For these SGLang would pick a runner of experts that the plugin leaves alone.
    model_type = json.loads(Path(model, "config.json").read_text())["model_type"]
    runner = "triton" if model_type in ("gpt_oss", "nemotron_h") else "auto"
    options = {
        "model_path": model, "attention_backend": backend, "skip_tokenizer_init": True, "grammar_backend": "none",
        "max_total_tokens": _CACHED_TOKENS, "mem_fraction_static": 0.9, "max_running_requests": _REQUESTS,
        "chunked_prefill_size": _CHUNK, "cuda_graph_max_bs_decode": _REQUESTS, "cuda_graph_bs_prefill": [64, _CHUNK],
        "kv_cache_dtype": cache_dtype, "moe_runner_backend": runner, "max_mamba_cache_size": 8 * _REQUESTS,
        "dtype": dtype, "log_level": "info", **(speculation if draft else {}),
    }  # fmt: skip

    def answers(generate):
        for prompts, sampling in rounds:
            sampling |= {"max_new_tokens": new_tokens, "ignore_eos": True}
            for result in generate(input_ids=prompts, sampling_params=sampling, return_logprob=True):
                logprobs, tokens, _ = zip(*result["meta_info"]["output_token_logprobs"], strict=True)
                yield {"tokens": tokens, "logprobs": logprobs, "cached": result["meta_info"]["cached_tokens"]}

    if over_http:
        with started(["sglang.launch_server"], options, "/generate") as post:
            yield from answers(post)
    else:
        with sglang.Engine(**options) as engine:
            yield from answers(engine.generate)


def with_vllm(model, backend, draft, tree, dtype, cache_dtype, is_hybrid, over_http, rounds, new_tokens):
    import vllm

    options = {
        "attention_backend": backend, "skip_tokenizer_init": True, "gpu_memory_utilization": 0.02,
        "kv_cache_memory_bytes": _CACHED_TOKENS * 4096, "max_num_seqs": _REQUESTS, "max_num_batched_tokens": _CHUNK,
        "max_model_len": 1024, "enable_prefix_caching": True, "dtype": dtype, "kv_cache_dtype": cache_dtype,
    }  # fmt: skip
    if draft:
        options["speculative_config"] = {"method": "eagle", "model": draft, "num_speculative_tokens": 3}
    # With its default for Mamba-2's prefix cache, the plugin would leave those layers to vLLM.
    # Other models fail if it is set.
    if is_hybrid:
        options["mamba_cache_mode"] = "align"
    for _, sampling in rounds:
        sampling |= {"max_tokens": new_tokens, "ignore_eos": True, "logprobs": 0}
    if over_http:
        yield from _from_vllm_serve(model, options, rounds)
        return
    engine = vllm.LLM(model, **options)
    for prompts, sampling in rounds:
        parameters = vllm.SamplingParams(**sampling, detokenize=False)
        for result in engine.generate([{"prompt_token_ids": own} for own in prompts], parameters, use_tqdm=False):
            tokens, candidates = result.outputs[0].token_ids, result.outputs[0].logprobs
            logprobs = [found[token].logprob for token, found in zip(tokens, candidates, strict=True)]
            yield {"tokens": tokens, "logprobs": logprobs, "cached": result.num_cached_tokens}


def _from_vllm_serve(model, options, rounds):
    """A request for each prompt, as an answer has only one count of cached tokens."""
    options |= {"enable_prompt_tokens_details": True, "return_tokens_as_token_ids": True}
    command = ["vllm.entrypoints.cli.main", "serve", model]
    with started(command, options, "/v1/completions") as post, ThreadPoolExecutor(_REQUESTS) as clients:
        for prompts, sampling in rounds:
            for reply in [clients.submit(post, prompt=own, return_token_ids=True, **sampling) for own in prompts]:
                (choice,), usage = reply.result()["choices"], reply.result()["usage"]
                logprobs, cached = choice["logprobs"]["token_logprobs"], usage["prompt_tokens_details"]["cached_tokens"]
                yield {"tokens": choice["token_ids"], "logprobs": logprobs, "cached": cached}


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    answers = list({"sglang": with_sglang, "vllm": with_vllm}[job.pop("engine")](**job))
    Path(sys.argv[2]).write_text(json.dumps(answers))
