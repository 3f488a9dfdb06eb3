"""What the families with experts share. Their `hidden_features` is one expert's width."""

from typing import Any

from jaxkernels.models._config import MAX_EXPERTS
from jaxkernels.models._families import llama
from jaxkernels.models._families.family import Stored
from jaxkernels.models._formats.settings import Settings
from jaxkernels.models._formats.tensor import Tensor, split_rows


def tensors(router: str, gate_up: str, down: str) -> dict[str, Stored]:
    """Llama's, with these names of transformers' for the experts."""
    return llama.TENSORS | {
        "layers.*.feed_forward.router": Stored(router, "ffn_gate_inp"),
        "layers.*.feed_forward.gate_up_stack": Stored(gate_up, "ffn_gate_exps ffn_up_exps"),
        "layers.*.feed_forward.down_stack": Stored(down, "ffn_down_exps"),
    }


def shared_tensors(module: str) -> dict[str, Stored]:
    """Those of a shared expert, which has this name in transformers."""
    gate_up = Stored(f"{module}.gate_proj {module}.up_proj", "ffn_gate_shexp ffn_up_shexp")
    return {
        "layers.*.feed_forward.shared.gate_up": gate_up,
        "layers.*.feed_forward.shared.down": Stored(f"{module}.down_proj", "ffn_down_shexp"),
    }


def split_gguf_gate_up(tensors: dict[str, Tensor]) -> None:
    split_rows(tensors, "ffn_gate_up_exps.weight", ("ffn_gate_exps.weight", "ffn_up_exps.weight"))


def _counts(settings: Settings, experts_key: str, chosen_key: str) -> dict[str, Any]:
    experts = settings.positive(experts_key, int, limit=MAX_EXPERTS)
    return {"num_experts": experts, "top_k": settings.positive(chosen_key, int, limit=experts)}


def read_counts(settings: Settings, experts: int, chosen: int) -> dict[str, Any]:
    """The arguments are transformers' defaults for the family."""
    settings.ignore("output_router_logits", "router_aux_loss_coef")  # `loss` takes the weight.
    key = "num_experts" if "num_experts" in settings.values else "num_local_experts"
    settings.set_defaults(**{key: experts}, num_experts_per_tok=chosen)
    counts = _counts(settings, key, "num_experts_per_tok")
    settings.only("num_local_experts", counts["num_experts"])
    return counts


def read_gguf_counts(settings: Settings) -> dict[str, Any]:
    return _counts(settings, "expert_count", "expert_used_count")


def write_counts(own: dict[str, Any], key: str = "num_local_experts") -> dict[str, Any]:
    return {key: own["num_experts"], "num_experts_per_tok": own["top_k"]}
