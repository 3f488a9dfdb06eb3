"""Every handler, called through `jax.ffi.ffi_call` with one thing wrong, returns an error.

A change that leaves the call valid must do no harm, which the sanitisers of `make test-full` see.

A handler notices a wrong type only in what it reads. So this also shows that each one reads every
operand and option that Python sends.
"""

import dataclasses
import re
from unittest import mock

import jax
import numpy as np
import pytest

from tests.support import SEEDS, odd_shapes

# Buffers with an axis that nothing else in the call determines, or that may have room to spare.
ELASTIC = (
    r".* (table|block_tables|(extra_)?(cache|indices)|scratch|partials|plan|matrices|logits"
    "|mask|states)|argmax x|causal_conv1d weight"
)
# Those whose type may not matter. `after` is there only so that XLA puts the call after it.
UNTYPED = r".* (after|scratch)"
# Options that reach a handler as the types of its results, or as which buffers there are.
IN_THE_BUFFERS = {"dtype", "wrt", "split_rows", "return_state"}
WILD_OPTIONS = {
    np.int64: [-(2**63), -1, 0, 1, 2**30 - 1, 2**32 + 1, 2**63 - 1],
    np.float32: [np.nan, 0, -np.inf],
}


@dataclasses.dataclass(eq=False)
class Call:
    target: str
    operands: dict  # of arrays
    results: dict  # of shapes
    options: dict

    def bind(self, arrays):
        """Gives one more result, which the handler ignores: it keeps the call alive."""
        names = {"operands": " ".join(self.operands), "results": " ".join(self.results)}
        shapes = [*self.results.values(), jax.ShapeDtypeStruct((), np.int32)]
        kernel = jax.ffi.ffi_call(self.target, shapes)
        return kernel(*(arrays[id(x)] for x in self.operands.values()), **names | self.options)[-1]

    def changed(self, part, name, value):
        """With None, without that entry."""
        entries = getattr(self, part) | {name: value}
        kept = {name: value for name, value in entries.items() if value is not None}
        return dataclasses.replace(self, **{part: kept})


def record(draw, d):
    """The FFI calls of a drawn call and of its backward pass."""
    function, args = draw(d)
    values = {(leaf.shape, leaf.dtype): leaf for leaf in jax.tree.leaves(args)}
    ffi_call, calls = jax.ffi.ffi_call, []

    def spy(target, shapes, **aliases):
        def call(*arrays, operands, results, **options):
            inputs = [values.get((x.shape, x.dtype), np.ones(x.shape, x.dtype)) for x in arrays]
            inputs = dict(zip(operands.split(), inputs, strict=True))
            outputs = dict(zip(results.split(), shapes, strict=True))
            calls.append(Call(target, inputs, outputs, options))
            kernel = ffi_call(target, shapes, **aliases)
            return kernel(*arrays, operands=operands, results=results, **options)

        return call

    with mock.patch.object(jax.ffi, "ffi_call", spy):
        odd_shapes.jitted(draw, function, "native").lower(*args)
    return calls


def wrong_buffers(name, shape, dtype):
    """Shapes and types for one buffer, with whether each is certain to be inconsistent."""
    typed = not re.fullmatch(UNTYPED, name)
    yield shape, np.int16, typed  # which no kernel takes
    yield shape, np.uint8 if dtype.itemsize > 2 else np.float32, False
    if shape:
        yield (), dtype, False
    for axis, size in enumerate(shape):
        for smaller in {size - 1, 0} if size else ():
            changed = (*shape[:axis], smaller, *shape[axis + 1 :])
            yield changed, dtype, typed and not re.fullmatch(ELASTIC, name)


def must_be_read(call, option):
    """Whether the option has a meaning in this call."""
    sent, linear = {*call.operands, *call.options}, call.options["op"].startswith("linear")
    if option == "mrope_interleaved":
        return "mrope_section" in sent
    if linear and option in ("eps", "norm_offset", "width"):
        return ("bias" if option == "width" else "norm") in sent
    if option in ("gate", "width"):  # They say where packed halves lie.
        return "up" not in sent
    return option not in IN_THE_BUFFERS


def mistakes(call):
    """A description, the changed call, and whether it must fail."""
    for part in ("operands", "results"):
        for name, buffer in getattr(call, part).items():
            yield f"no {name}", call.changed(part, name, None), False
            label = f"{call.options['op']} {name}"
            for shape, dtype, must_fail in wrong_buffers(label, buffer.shape, buffer.dtype):
                wrong = jax.ShapeDtypeStruct(shape, dtype)
                if part == "operands":
                    wrong = (
                        np.resize(buffer, shape) if dtype == buffer.dtype else np.ones(shape, dtype)
                    )
                yield (
                    f"{name} as {wrong.dtype}{list(shape)}",
                    call.changed(part, name, wrong),
                    must_fail,
                )
        names = " ".join(getattr(call, part))
        yield f"too few {part}", call.changed("options", part, "spare " * 20 + names), True
    for name, value in call.options.items():
        if isinstance(value, np.ndarray):
            wild = [value[:1], np.full_like(value, -1), np.full_like(value, 2**63 - 1)]
        else:
            wild = [*map(type(value), WILD_OPTIONS.get(type(value), []))]
            wild += [np.bool_(not value)] if isinstance(value, np.bool_) else []
            wild += ["nonsense"] if isinstance(value, str) else []
        for other in wild if name == "op" else [None, *wild]:
            yield f"{name}={other!r}", call.changed("options", name, other), name == "op"
        if name != "op":
            unreadable = call.changed("options", name, np.int8(-77))  # No option has this type.
            yield f"{name} as int8", unreadable, must_be_read(call, name)


def errors_of(calls):
    """Each call's error, or None. They are the branches of one program, to compile once."""
    arrays = jax.device_put({id(x): x for call in calls for x in call.operands.values()})
    # A CUDA graph would record every branch, and so meet every error at once.
    no_graphs = {"xla_gpu_graph_min_graph_size": 2**30}
    branches = [call.bind for call in calls]
    run = jax.jit(lambda i, arrays: jax.lax.switch(i, branches, arrays), compiler_options=no_graphs)
    for index in range(len(calls)):
        try:
            run(np.int32(index), arrays).block_until_ready()
            yield None
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            assert re.search(r"INVALID_ARGUMENT: .*jaxkernels \w+: ", str(error)), (
                f"{error} from {calls[index]}"
            )
            yield error


def accepted_mistakes(call):
    descriptions, wrong, must_fail = zip(*mistakes(call), strict=True)
    *errors, last = errors_of([*wrong, call])
    assert last is None
    return [d for d, must, e in zip(descriptions, must_fail, errors, strict=True) if must and not e]


@pytest.mark.parametrize("seed", [0, *SEEDS[3::3]])
@pytest.mark.parametrize("draw", odd_shapes.DRAWS, ids=lambda draw: draw.__name__)
def test_an_inconsistent_call_is_an_error(draw, seed):
    for call in record(draw, odd_shapes.Draw(draw, seed)):
        accepted = accepted_mistakes(call)
        assert not accepted, f"{call.target} accepts {accepted}"


def test_what_a_handler_never_reads_is_found():
    x = np.ones((2, 8), np.float32)
    options = {"op": "softmax", "scale": np.float32(1)}
    call = Call(
        "jaxkernels_softmax", {"x": x}, {"y": jax.ShapeDtypeStruct(x.shape, x.dtype)}, options
    )
    call = call.changed("operands", "bias", np.ones((), np.float32))
    call = call.changed("options", "softcap", np.float32(30))
    assert accepted_mistakes(call) == ["bias as int16[]", "softcap as int8"]
