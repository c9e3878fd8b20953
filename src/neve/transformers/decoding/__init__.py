"""Steps of decoding, in which each row of the batch has one new token, as one CUDA graph of fused layers.

Nothing is asked of the caller: it passes transformers' ordinary `DynamicCache`, and finds there what it would have.

- forward.py decides which calls are such steps, and step.py records and replays them.
- watch.py notices changes to the model, and run_ahead.py keeps `generate` from waiting for each step.
- cache.py gives the cache's keys and values room to grow in place, and pages.py attends to them there.
- blocks.py, mixers.py and mlps.py are the fused layers, which exist only inside a step.
"""
