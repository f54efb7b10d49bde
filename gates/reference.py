"""transformers' own model in float32, with one layer in memory at a time."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils.logging import set_tqdm_hook

from moeforge.export.checkpoint import Checkpoint
from moeforge.export.probes import probe_directions
from moeforge.gates.errors import GateInputError

WORKING_BYTES = 4 * 10**9  # logits and activations

# A layer as a function of the residual stream [N, D]. Also gives the probes after attention and MLP, [N, 2, R].
LayerFunction = Callable[[Tensor], tuple[Tensor, Tensor]]


class Reference:
    """Runs passages laid end to end: N is the number of their tokens together."""

    def __init__(self, checkpoint: Checkpoint, passages: Sequence[Sequence[int]]) -> None:
        self.device = _device(checkpoint)
        self._checkpoint = checkpoint
        config = deepcopy(checkpoint.architecture.config)
        config.output_router_logits = config.output_attentions = config.output_hidden_states = False
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, attn_implementation="sdpa", experts_implementation="eager"
            )
        self.model: Any = model.eval().requires_grad_(False)
        self.model.model.rotary_emb = type(model.model.rotary_emb)(config).to(self.device)
        self._load_ends()
        self._directions = torch.from_numpy(probe_directions(config.hidden_size)).to(self.device)

        # With stand-ins for its layers, the model's own code supplies embeddings, masks, rope and head.
        self._layers = self.model.model.layers
        self._stand_ins: Any = nn.ModuleList(_StandIn() for _ in self._layers)
        self._passages = [torch.tensor([tokens], device=self.device) for tokens in passages]
        self._calls: list[list[dict[str, Any]]] = []

    def embed(self) -> Tensor:
        """[N, D], from the weights as they are now."""
        self.model.model.layers = self._stand_ins
        self._calls, embedded = [], []
        for tokens in self._passages:
            self.model.model(tokens, use_cache=False)
            self._calls.append([stand_in.call for stand_in in self._stand_ins])
            embedded.append(self._stand_ins[0].given[0])
        return torch.cat(embedded)

    def layers(self) -> Iterator[tuple[nn.Module, LayerFunction]]:
        """Each layer's weights are freed when the next is asked for. Call `embed` first."""
        for index, layer in enumerate(self._layers):
            self.model.model.layers = self._layers
            self._load(lambda name: f"layers.{index}." in name, layer)  # noqa: B023
            self._widen(layer)
            yield layer, self._function(layer, [calls[index] for calls in self._calls])
            layer.to_empty(device="meta")

    def outer_matrices(self) -> list[tuple[str, nn.Parameter]]:
        """The embeddings, and the head unless it is tied to them."""
        named = self.model.named_parameters()
        return [(name.removeprefix("model."), parameter) for name, parameter in named if "layers." not in name]

    def logits(self, residual: Tensor, head: Tensor | None = None) -> Tensor:
        """[n, D] after the last layer -> [n, V], through `head` or else the head's weights as they are now."""
        self.model.model.layers = self._stand_ins
        replaced = {} if head is None else {"lm_head.weight": head}
        arguments = {"inputs_embeds": residual.unsqueeze(0), "use_cache": False}
        with self._stand_ins[-1].register_forward_hook(lambda *_: residual.unsqueeze(0)):
            output = torch.func.functional_call(self.model, replaced, kwargs=arguments, tie_weights=False)
        logits: Tensor = output.logits[0]
        return logits

    def _function(self, layer: Any, calls: list[dict[str, Any]]) -> LayerFunction:
        lengths = [tokens.shape[1] for tokens in self._passages]
        attend = layer.self_attn.forward
        attended: list[Tensor] = []

        def by_passage(hidden_states: Tensor, **_: object) -> tuple[Tensor, None]:
            parts = zip(hidden_states.split(lengths, dim=1), calls, strict=True)
            return torch.cat([attend(part, **call)[0] for part, call in parts], dim=1), None

        def run(residual: Tensor) -> tuple[Tensor, Tensor]:
            (output,) = layer(residual.unsqueeze(0))
            return output, torch.stack([attended.pop()[0], output], dim=1) @ self._directions

        # Only attention keeps the passages apart; the experts are faster with all tokens at once.
        layer.self_attn.forward = by_passage
        layer.post_attention_layernorm.register_forward_pre_hook(lambda _, given: attended.extend(given))
        return run

    def _load_ends(self) -> None:
        body, head = self.model.model, self.model.lm_head
        ends = nn.ModuleList([body.embed_tokens, body.norm, head])
        self._load(lambda name: "layers." not in name, ends)
        if self.model.config.tie_word_embeddings:
            stored = head if body.embed_tokens.weight.is_meta else body.embed_tokens
            head.weight = body.embed_tokens.weight = stored.weight
        self._widen(ends)

    def _load(self, wanted: Callable[[str], bool], module: nn.Module) -> None:
        """Through transformers' own loader, so that the reference shares no tensor naming with export/."""
        tensors = {name: stored.mapped for name, stored in self._checkpoint.tensors.items() if wanted(name)}
        # The loader copies separate experts twice to join them, so they are widened only afterwards.
        if len(stored_types := {tensor.dtype for tensor in tensors.values()}) == 1:
            module.to(stored_types.pop())
        renames: Any = get_model_conversion_mapping(self.model)
        settings = LoadStateDictConfig(dtype=torch.float32, device_map={"": self.device}, weight_mapping=renames)
        hook = set_tqdm_hook(lambda bar, arguments, options: bar(*arguments, **options | {"disable": True}))
        try:
            convert_and_load_state_dict_in_model(self.model, tensors, settings)
        finally:
            set_tqdm_hook(hook)

    def _widen(self, module: nn.Module) -> None:
        """Copies even what is float32 already: the gate overwrites it, and it may be a view of the checkpoint."""
        wanted = set(module.parameters())
        for name, parameter in self.model.named_parameters():
            if parameter not in wanted:
                continue
            if parameter.is_meta:
                raise GateInputError(
                    f"{self._checkpoint.folder}: transformers finds no {name} of the shape that the config implies. "
                    "Check that the config and the weights belong together."
                )
            parameter.data = parameter.data.to(torch.float32, copy=True)


def _device(checkpoint: Checkpoint) -> torch.device:
    """A GPU, if one has room to spare: an engine may be holding most of it."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    spec = checkpoint.architecture.spec
    layer = sum(tensor.mapped.numel() for tensor in checkpoint.tensors.values()) // len(spec.layers)
    needed = 4 * (2 * layer + 3 * spec.vocabulary * spec.hidden) + WORKING_BYTES
    return torch.device("cuda" if torch.cuda.mem_get_info()[0] > needed else "cpu")


class _StandIn(nn.Module):
    """Notes what a layer is called with, and changes nothing."""

    def forward(self, hidden_states: Tensor, **call: Any) -> Tensor:
        self.given = hidden_states
        self.call = {name: call[name] for name in ("attention_mask", "position_embeddings")}
        return hidden_states
