"""How `generate` takes its prompts: many at once, and from the caller's own buffers."""

import numpy as np

from jaxkernels import models
from jaxkernels.models._engine import sizes
from tests.models.model_files import recorded, tiny


def test_more_prompts_than_a_chunk_holds_keep_their_own_options_and_draws(monkeypatch):
    expected = recorded("qwen3")
    prompts, temperature = [[5]] * 21 + expected["prompts"] * 2, [1e4] * 21 + [0] * 6
    options = {"max_new_tokens": 3, "temperature": temperature, "stop_ids": ()}
    in_one_chunk = models.generate(tiny("qwen3"), prompts, **options)
    monkeypatch.setattr(sizes, "_CPU_CHUNK", 32)
    monkeypatch.setattr(sizes, "_ACCELERATOR_CHUNK", 32)
    ids = models.generate(tiny("qwen3"), prompts, **options)
    assert ids == in_one_chunk
    assert ids[21:] == [row[:3] for row in expected["greedy"]] * 2
    assert len({row[0] for row in ids[:21]}) > 15


def test_the_callers_buffers_are_read_at_once():
    expected = recorded("qwen3")
    prompts = [np.array(prompt, np.int32) for prompt in expected["prompts"]]
    temperature, stop_ids = np.zeros(3, np.float32), np.int32([319])
    steps = models.stream(
        tiny("qwen3"), prompts, max_new_tokens=20, temperature=temperature, stop_ids=stop_ids
    )
    for buffer in (*prompts, temperature, stop_ids):
        buffer[:] = expected["greedy"][0][0]
    assert np.transpose(list(steps)).tolist() == expected["greedy"]

    def one_buffer():
        buffer = []
        for prompt in expected["prompts"]:
            buffer[:] = prompt
            yield buffer

    ids = models.generate(tiny("qwen3"), one_buffer(), max_new_tokens=20, stop_ids=())
    assert ids == expected["greedy"]
