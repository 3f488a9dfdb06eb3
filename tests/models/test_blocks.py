"""The framework-free blocks, put together by hand into a model."""

import functools

import jax
import numpy as np
import pytest

import jaxkernels as jk
from jaxkernels import blocks
from tests.models.model_files import DATA, read_folder, recorded
from tests.support import normal

HEADS = {"num_heads": 2, "num_kv_heads": 2}


def pack(arrays, shards):
    pieces = zip(*(np.split(array, shards) for array in arrays), strict=True)
    return np.concatenate([piece for shard in pieces for piece in shard])


def weights_of(form, shards):
    _, tensors = read_folder(DATA / "llama-biased")

    def linear(*names, shards=1):
        weights, biases = (
            tuple(tensors[f"model.layers.0.{name}_proj.{kind}"] for name in names)
            for kind in ("weight", "bias")
        )
        weight, bias = pack(weights, shards), pack(biases, shards)
        if form == "callable":
            return jax.tree_util.Partial(lambda w, b, x: jk.linear(x, w, b), weight, bias)
        return blocks.Linear(weights if form == "separate" else weight, bias)

    return {
        "embedding": tensors["model.embed_tokens.weight"],
        "attention": blocks.AttentionWeights(
            linear("self_attn.q", "self_attn.k", "self_attn.v", shards=shards),
            linear("self_attn.o"),
        ),
        "mlp": blocks.FeedForwardWeights(
            linear("mlp.gate", "mlp.up", shards=shards), linear("mlp.down")
        ),
        "norms": [
            tensors[f"model.{name}norm.weight"]
            for name in ("layers.0.input_layer", "layers.0.post_attention_layer", "")
        ],
    }


@pytest.mark.parametrize(
    ("form", "shards", "deferred"),
    [("packed", 1, False), ("packed", 2, True), ("separate", 2, False), ("callable", 1, True)],
)
def test_blocks_make_the_model(form, shards, deferred):
    expected = recorded("llama-biased")

    @jax.jit
    def model(w, table, tokens):
        x = jk.embedding(w["embedding"], tokens)
        x = blocks.Stream(x) if deferred else x
        x, cache = blocks.attention_block(
            x, w["norms"][0], w["attention"], np.arange(20), table, shards=shards, **HEADS
        )
        x = blocks.feed_forward(x, w["norms"][1], w["mlp"], shards=shards)
        assert cache is None
        assert isinstance(x, blocks.Stream) == deferred
        head = (x, w["norms"][2], w["embedding"])
        return blocks.classify(*head, index=None), blocks.classify(*head), blocks.predict(*head)

    logits, last, ids = model(weights_of(form, shards), jk.rope_table(32, 20), expected["tokens"])
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-4)
    np.testing.assert_allclose(last, expected["logits"][:, -1], atol=1e-4)
    np.testing.assert_array_equal(ids, expected["logits"][:, -1].argmax(-1))


def test_a_cache_needs_pages():
    weights, cache = weights_of("packed", 1)["attention"], jk.KVCache.zeros(1, 4, 2, 32, np.float32)
    x, table = np.ones((1, 64), np.float32), jk.rope_table(32, 4)
    with pytest.raises(ValueError, match="both cache and pages"):
        blocks.self_attention(x, weights, np.arange(1), table, cache=cache, **HEADS)


def test_the_tuples_serialise_in_an_exported_program():
    pytest.importorskip("flatbuffers")
    x = np.ones(3, np.float32)
    tree = weights_of("separate", 1), blocks.Stream(x), blocks.Pages(x, x, x)
    stored = jax.export.export(jax.jit(lambda tree: tree))(tree).serialize()
    jax.tree.map(np.testing.assert_array_equal, jax.export.deserialize(stored).call(tree), tree)


def test_each_norm_of_a_block_has_its_own_offset(rng):
    x, table = normal(rng, (5, 64)), jk.rope_table(32, 5)
    plain, own, head = weights_of("packed", 1)["attention"], normal(rng, 64), normal(rng, (2, 32))

    def block(own, head, **offsets):
        weights = plain._replace(qk_norm=None if head is None else tuple(head))
        return blocks.attention_block(x, own, weights, np.arange(5), table, **HEADS, **offsets)[0]

    close = functools.partial(np.testing.assert_allclose, atol=1e-4)
    close(block(own, head, norm_offset=1), block(own + 1, head))
    close(block(own, head, weight_offset=1), block(own, head + 1))
    with pytest.raises(ValueError, match="pass norm_offset"):
        block(own, None, weight_offset=1)
