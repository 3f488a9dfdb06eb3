"""Sharding over Auto mesh axes, which XLA decides after lowering.

The op lowers to one custom call that carries a Shardy rule, for propagation, and a description of
the invocation. XLA's partitioner calls back with the shardings, and gets the program for one shard.
The description is plain text, so `jax.export` and the compilation cache both work.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir

from jaxkernels._core import jax_internals
from jaxkernels._core.backends import TARGET_PREFIX
from jaxkernels._core.invocation import Invocation
from jaxkernels._core.sharding import auto_splits, explicit
from jaxkernels._core.signature import Layout, Signature

TARGET = TARGET_PREFIX + "partitioned"
Native = Callable[[Invocation, str], Callable[..., list[Any]]]


def is_needed(ctx: Any) -> bool:
    context, mesh = ctx.module_context.axis_context, explicit.mesh_of(ctx.avals_in)
    if not isinstance(context, mlir.ShardingContext) or context.num_devices == 1:
        return False
    has_values = all(0 not in aval.shape for aval in (*ctx.avals_in, *ctx.avals_out))
    return has_values and (mesh.empty or bool(mesh.auto_axes))


def refuse_what_gspmd_aborts_on(ctx: Any, call: Invocation) -> None:
    mesh = explicit.mesh_of(ctx.avals_in)
    if mesh.manual_axes and mesh.auto_axes and not jax.config.values["jax_use_shardy_partitioner"]:
        raise ValueError(
            f"{call.op_name}: in a shard_map that leaves the Auto axes {mesh.auto_axes}, a kernel "
            "needs jax_use_shardy_partitioner=True, JAX's default"
        )


def _sharding_rule(signature: Signature) -> ir.Attribute:
    shared = [factor for factor, size in signature.sizes.items() if size > 1]
    sizes = [signature.sizes[factor] for factor in shared]

    def axis(factor: str | None, size: int) -> ir.Attribute:
        indices = []
        if factor in shared:
            indices.append(shared.index(factor))
            size //= signature.sizes[factor]
        if size > 1 or not indices:  # What is left of the axis stays whole.
            indices.append(len(sizes))
            sizes.append(size)
        return sdy.DimMappingAttr.get(indices)

    def tensor(layout: Layout) -> ir.Attribute:
        return sdy.TensorMappingAttr.get(list(map(axis, layout.factors, layout.shape)))

    operands, results = list(map(tensor, signature.operands)), list(map(tensor, signature.results))
    whole = list(range(len(shared), len(sizes)))
    return sdy.OpShardingRuleAttr.get(
        sizes, operands, results, need_replication_factors=whole, is_custom=True
    )


def partitioned_call(ctx: Any, operands: Sequence[Any], call: Invocation, platform: str) -> Any:
    lower = jax.ffi.ffi_lowering(
        TARGET,
        api_version=2,
        backend_config=f"{platform} {call.to_json()}",
        extra_attributes={"sdy.sharding_rule": _sharding_rule(call.signature(ctx.avals_in))},
    )
    return lower(ctx, *operands)


def _all_reduce(value: ir.Value, groups: Any, channel: int) -> ir.Value:
    reduction = stablehlo.AllReduceOp(
        [value.type],
        [value],
        replica_groups=ir.DenseIntElementsAttr.get(groups),
        channel_handle=stablehlo.ChannelHandle.get(channel, 1),
        use_global_device_ids=True,
    )
    scalar = ir.RankedTensorType.get([], ir.RankedTensorType(value.type).element_type)
    block = reduction.regions[0].blocks.append(scalar, scalar)
    with ir.InsertionPoint(block):
        stablehlo.return_([stablehlo.add(*block.arguments)])
    return reduction.result


def _sum_results(module: ir.Module, groups: Sequence[Any]) -> None:
    main: Any = ir.SymbolTable(module.operation)["main"]
    ending = list(main.entry_block.operations)[-1]
    with module.context, ending.location, ir.InsertionPoint(ending):
        for i, group in enumerate(groups):
            if group.shape[1] > 1:
                ending.operands[i] = _all_reduce(ending.operands[i], group, channel=i + 1)


def _single_device_module(function: Callable[..., Any], shapes: Any, platform: str) -> ir.Module:
    def lower() -> ir.Module:
        traced = jax.jit(function, keep_unused=True).trace(*shapes)
        return traced.lower(lowering_platforms=(platform,)).compiler_ir()

    # The caller's mesh is state of its thread, which a new thread does not see.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lower).result()


def _plan(
    shapes: Sequence[Any], shardings: Sequence[Any], config: bytes, result_sharding: Any = None
) -> tuple[str, Invocation, Signature, auto_splits.Plan]:
    platform, _, description = config.decode().partition(" ")
    call = Invocation.from_json(description)
    signature = call.signature(
        [jax.ShapeDtypeStruct(shape.dimensions(), shape.numpy_dtype()) for shape in shapes]
    )
    known = list(zip(signature.operands, shardings, strict=True))
    if result_sharding is not None:
        known += zip(signature.results, result_sharding.tuple_elements(), strict=False)
    return platform, call, signature, auto_splits.Plan.following(signature, known)


def _result_sharding(signature: Signature, plan: auto_splits.Plan, shape: Any) -> Any:
    shardings = [plan.sharding(layout) for layout in signature.results]
    if shape.is_tuple():
        return jax_internals.HloSharding.tuple_sharding(shape, shardings)
    return shardings[0]


def _infer(shapes: Sequence[Any], shardings: Sequence[Any], result: Any, config: bytes) -> Any:
    _, _, signature, plan = _plan(shapes, shardings, config)
    return _result_sharding(signature, plan, result)


def _partition(
    native: Native,
    shapes: Sequence[Any],
    shardings: Sequence[Any],
    result: Any,
    result_sharding: Any,
    config: bytes,
) -> tuple[bytes, list[Any], Any]:
    platform, call, signature, plan = _plan(shapes, shardings, config, result_sharding)
    shards = [
        jax.ShapeDtypeStruct(plan.shard_shape(layout), shape.numpy_dtype())
        for layout, shape in zip(signature.operands, shapes, strict=True)
    ]
    module = _single_device_module(native(call, platform), shards, platform)
    _sum_results(module, [plan.sum_groups(layout) for layout in signature.results])
    return (
        mlir.module_to_bytecode(module),
        [plan.sharding(layout) for layout in signature.operands],
        _result_sharding(signature, plan, result),
    )


def register(native: Native) -> None:
    """`native(call, platform)` is the function that one device runs on its shards."""
    jax_internals.register_partitioner(TARGET, partial(_partition, native), _infer)
