import zlib

import jax
import numpy as np
import pytest

import jaxkernels as jk
from jaxkernels.arrays.block_formats import FORMATS
from tests.support.quantized import every_qtype, random_blocks, random_tensor

gguf = pytest.importorskip("gguf")
from_ggml = jk.QuantizedTensor.from_ggml


@every_qtype
def test_any_bytes_round_trip_from_host_and_device(qtype, rng):
    kind = gguf.GGMLQuantizationType[qtype]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    data = rng.integers(0, 256, (5, 512 // block_size * block_bytes), np.uint8)
    on_host = from_ggml(data.ravel(), kind, (5, 512))
    on_device = from_ggml(jax.numpy.asarray(data), qtype.lower(), (5, 512))
    for weight in (on_host, on_device):
        assert (weight.qtype, weight.shape, weight.block_size) == (qtype, (5, 512), block_size)
        assert data.size <= weight.nbytes <= 1.04 * data.size
        np.testing.assert_array_equal(weight.to_ggml(), data)


def test_the_stored_layout_never_changes():
    """Checkpoints hold the leaves, under these names."""
    checksums = {}
    for qtype, fmt in FORMATS.items():
        data = (np.arange(2 * fmt.ggml_bytes) ** 2 * 31 % 251).astype(np.uint8)
        weight = from_ggml(data, qtype, (1, 2 * fmt.block_size))
        checksums[qtype] = zlib.crc32(
            b"".join(
                f"{jax.tree_util.keystr(path)}{leaf.shape}".encode() + np.asarray(leaf).tobytes()
                for path, leaf in jax.tree.leaves_with_path(weight)
            )
        )
    assert checksums == {
        "Q8_0": 2779552570,
        "Q4_0": 2967240663,
        "Q4_1": 2637588571,
        "Q5_0": 1552567869,
        "Q5_1": 4054402311,
        "Q2_K": 489927551,
        "Q3_K": 773893094,
        "Q4_K": 853799581,
        "Q5_K": 1784961583,
        "Q6_K": 1120685349,
        "IQ4_NL": 2967240663,
        "IQ4_XS": 2456901925,
        "MXFP4": 2898626674,
    }


def test_the_tensor_does_not_share_the_callers_memory(rng):
    data = random_blocks(rng, "Q8_0", (1, 32))
    original, weight = data.copy(), from_ggml(data, "Q8_0", (1, 32))
    data[:] = 0
    np.testing.assert_array_equal(weight.to_ggml(), original)


@pytest.mark.parametrize("qtype", ["Q4_0", "Q6_K"])
def test_rows_slice_and_join(qtype, rng):
    weight = random_tensor(rng, qtype, (7, 256))
    data = weight.to_ggml()
    joined = jax.jit(lambda w: jk.QuantizedTensor.concatenate([w[5:], w[:0], w[1:6:2]]))(weight)
    assert joined.shape == (5, 256)
    np.testing.assert_array_equal(joined.to_ggml(), data[[5, 6, 1, 3, 5]])
    assert weight[:0].to_ggml().shape == (0, data.shape[1])


def test_stand_in_leaves(rng):
    weight = random_tensor(rng, "Q5_K", (3, 256))
    abstract = jax.eval_shape(lambda w: w, weight)
    assert (abstract.shape, abstract.nbytes) == (weight.shape, weight.nbytes)
    assert repr(weight) == "QuantizedTensor(Q5_K, shape=(3, 256))"
    assert "Q5_K" in repr(jax.tree.map(lambda _: "anything", weight))


@pytest.mark.parametrize(
    ("data", "qtype", "shape", "error", "message"),
    [
        (np.zeros(34, np.int8), "Q8_0", (1, 32), TypeError, "data must be uint8, got int8"),
        (np.zeros(33, np.uint8), "Q8_0", (1, 32), ValueError, "34 bytes .* got 33"),
        (np.zeros(34, np.uint8), "Q8_1", (1, 32), ValueError, "qtype must be one of .*'Q8_1'"),
        (np.zeros(34, np.uint8), gguf.GGMLQuantizationType.F16, (1, 17), ValueError, "'F16'"),
        (np.zeros(144, np.uint8), "Q4_K", (2, 128), ValueError, "block of 256, got 128"),
        (np.zeros(34, np.uint8), "Q8_0", (32,), ValueError, "shape must be two sizes"),
        (np.zeros(34, np.uint8), "Q8_0", (-1, -32), ValueError, "shape must be two sizes"),
    ],
)
def test_bad_data(data, qtype, shape, error, message):
    with pytest.raises(error, match=f"from_ggml: .*{message}"):
        from_ggml(data, qtype, shape)


def test_bad_uses(rng):
    weight = random_tensor(rng, "Q8_0", (2, 32))
    for others in ([random_tensor(rng, "Q4_0", (2, 32))], [random_tensor(rng, "Q8_0", (2, 64))]):
        with pytest.raises(ValueError, match="same qtype and width"):
            jk.QuantizedTensor.concatenate([weight, *others])
    with pytest.raises(ValueError, match="one or more"):
        jk.QuantizedTensor.concatenate([])
    with pytest.raises(TypeError, match="slice of rows"):
        weight[0]
    with pytest.raises(TypeError, match=r"weight\.codes must be uint8, got float32"):
        jk.dequantize(jax.tree.map(lambda plane: plane.astype("float32"), weight))
    with pytest.raises(ValueError, match=r"weight\.codes must be \[out, blocks, 16\] for Q4_0"):
        jk.dequantize(jk.QuantizedTensor(weight.codes, None, weight.scales, "Q4_0"))
