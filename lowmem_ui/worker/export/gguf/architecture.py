"""How llama.cpp wants a family: its hyperparameters, and the name and form of each tensor."""

import math
from dataclasses import dataclass
from typing import Any

import gguf
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lowmem_ui.errors import InputError
from lowmem_ui.plan.exporting import GGUF_ARCHITECTURES
from lowmem_ui.worker.model.skeleton import Skeleton

# llama.cpp takes a Gemma with this many layers for the 27B, whose attention is scaled otherwise.
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}


@dataclass(frozen=True)
class Form:
    """A tensor in a GGUF is (transformers' + shift) x factor, perhaps with each head's rows in another order."""

    name: str
    shift: float = 0.0
    factor: float = 1.0
    head_rows: int = 1  # Above 1: RoPE pairs neighbouring rows, where transformers pairs the head's two halves.

    def to_gguf(self, rows: torch.Tensor) -> torch.Tensor:
        if self.head_rows > 1:
            rows = rows.unflatten(0, (-1, 2, self.head_rows // 2)).transpose(1, 2).flatten(0, 2)
        return (rows.float() + self.shift) * self.factor if self.shift or self.factor != 1 else rows

    def from_gguf(self, rows: torch.Tensor) -> torch.Tensor:
        if self.head_rows > 1:
            rows = rows.unflatten(0, (-1, self.head_rows // 2, 2)).transpose(1, 2).flatten(0, 2)
        return rows / self.factor - self.shift if self.shift or self.factor != 1 else rows


class Architecture:
    def __init__(self, config: Any) -> None:
        self.name = GGUF_ARCHITECTURES[config.model_type]
        self.skeleton = Skeleton(config, torch.float32)
        self.config = config = config.get_text_config()
        self._head_size: int = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._rope: dict[str, Any] = config.rope_parameters.get("full_attention", config.rope_parameters)
        self._rope_size = int(self._head_size * self._rope.get("partial_rotary_factor", 1))

    def forms(self, keys: dict[str, str]) -> dict[str, Form]:
        """The form of each of the text model's tensors, by its key. `keys` is the skeleton's `keys_on_disk`."""
        embedding, head = self.skeleton.table_names
        architecture = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == self.name)
        names = gguf.get_tensor_name_map(architecture, self.config.num_hidden_layers)
        decoder = self.skeleton.stack_name.removesuffix("layers")
        forms = {}
        for name, key in keys.items():
            if name.startswith(decoder):
                found = names.get_name(f"model.{name.removeprefix(decoder)}", try_suffixes=(".weight", ".bias"))
                if found is None:
                    raise InputError(f"llama.cpp has no place for this model's {name}. Export a merged model instead.")
                forms[key] = self._form(found)
        if self.skeleton.module.get_parameter(head) is not self.skeleton.module.get_parameter(embedding):
            if self.name == "gemma2":
                raise InputError(
                    "Here the head differs from the embedding, and llama.cpp has one table for both in Gemma 2. "
                    "Export a merged model instead."
                )
            forms[keys[head]] = Form("output.weight")
        return forms

    def _form(self, name: str) -> Form:
        if self.name == "llama":
            return Form(name, head_rows=self._head_size if ".attn_q." in name or ".attn_k." in name else 1)
        if self.name not in _LAYERS_OF_27B:
            return Form(name)
        # A GGUF cannot state Gemma's attention scale, so one that llama.cpp would not assume goes into the queries.
        config = self.config
        is_27b = config.num_hidden_layers == _LAYERS_OF_27B[self.name]
        assumed = config.hidden_size // config.num_attention_heads if is_27b else self._head_size
        scales_queries = (".attn_q_norm." if self.name == "gemma3" else ".attn_q.") in name
        factor = math.sqrt(assumed / config.query_pre_attn_scalar) if scales_queries else 1.0
        return Form(name, shift=float(name.endswith("norm.weight")), factor=factor)

    def describe(self, writer: Any) -> dict[str, torch.Tensor]:
        """Add the hyperparameters to a GGUFWriter. Returns the tensors that RoPE needs, which no checkpoint has."""
        config = self.config
        writer.add_block_count(config.num_hidden_layers)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_vocab_size(config.vocab_size)
        if self.name == "phi3":
            writer.add_sliding_window(config.sliding_window or 0)
        if self.name in _LAYERS_OF_27B:
            self._describe_gemma(writer)
        return self._describe_rope(writer)

    def _describe_gemma(self, writer: Any) -> None:
        config = self.config
        is_full = [kind == "full_attention" for kind in config.layer_types]
        period = [*is_full, True].index(True) + 1
        if is_full != [(layer + 1) % period == 0 for layer in range(len(is_full))]:
            raise InputError("llama.cpp cannot follow this model's order of window layers. Export a merged model.")
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern(period)
        if self.name == "gemma3":
            writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
        else:
            writer.add_attn_logit_softcapping(config.attn_logit_softcapping or 1e4)
        if config.final_logit_softcapping or self.name == "gemma2":
            writer.add_final_logit_softcapping(config.final_logit_softcapping or 1e4)

    def _describe_rope(self, writer: Any) -> dict[str, torch.Tensor]:
        rope, kind = self._rope, self._rope["rope_type"]
        writer.add_rope_freq_base(rope["rope_theta"])
        writer.add_rope_dimension_count(self._rope_size)
        if kind in ("yarn", "longrope"):
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        if kind in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
            writer.add_rope_scaling_factor(rope["factor"])
        elif kind == "llama3":
            plain = rope["rope_theta"] ** -(torch.arange(0, self._rope_size, 2) / self._rope_size)
            return {"rope_freqs.weight": plain / ROPE_INIT_FUNCTIONS[kind](self.config)[0]}
        elif kind == "longrope":
            writer.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS[kind](self.config)[1])
            return {f"rope_factors_{span}.weight": torch.tensor(rope[f"{span}_factor"]) for span in ("long", "short")}
        elif kind not in ("default", "dynamic"):  # Dynamic scaling begins only past the stated context.
            raise InputError(f"llama.cpp lacks this model's kind of position encoding ({kind}). Export a merged model.")
        return {}
