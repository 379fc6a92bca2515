"""For each line of [folder, ids, count], generate with onnxruntime-genai and print what it took."""

import functools
import json
import sys
import time

import onnxruntime_genai as genai

load = functools.cache(genai.Model)
for folder, ids, count in map(json.loads, sys.stdin):
    model = load(folder)
    settings = genai.GeneratorParams(model)
    length = len(ids) + count
    settings.set_search_options(min_length=length, max_length=length, do_sample=False)
    began, times = time.perf_counter(), []
    generator = genai.Generator(model, settings)
    generator.append_tokens(ids)
    for _ in range(count):
        generator.generate_next_token()
        times.append(time.perf_counter() - began)
    new_ids = generator.get_sequence(0).tolist()[len(ids) :]
    print(json.dumps([times[0], times[-1], new_ids]), flush=True)
