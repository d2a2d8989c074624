"""transformers' own model with no weights in it, and how a checkpoint's keys map onto it."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.integrations import sdpa_attention
from transformers.pytorch_utils import Conv1D

from lowmem_ui.errors import InputError
from lowmem_ui.plan.base import read_json

_SHARES_KEY_HEADS = sdpa_attention.use_gqa_in_sdpa


def read_config(folder: Path, changes: Mapping[str, Any] | None = None) -> Any:
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (ValueError, KeyError, OSError) as error:
        family = read_json(folder / "config.json").get("model_type", "unnamed")
        raise InputError(
            f"The installed transformers cannot read this model's config (family: {family}), and code that comes "
            f"with a model is never run. Update transformers or choose another model. ({str(error).splitlines()[0]})"
        ) from None
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or getattr(config, "is_encoder_decoder", False):
        raise InputError(f"{config.model_type} is not a causal language model. Choose a text-generation model.")
    config.__dict__.pop("quantization_config", None)  # Stored weights are decoded by us, not by its modules.
    for part in (config, config.get_text_config()):
        part.update(dict(changes or {}))
    return config


def attention_kind(config: Any) -> dict[str, str]:
    """Fused attention has no soft cap, and some transformers releases drop it there without a word."""
    return {"attn_implementation": "eager"} if getattr(config.get_text_config(), "attn_logit_softcapping", None) else {}


def allow_shared_key_heads(allowed: bool) -> None:
    """transformers takes any card to have the kernel for this, and has no setting to say otherwise."""
    sdpa_attention.use_gqa_in_sdpa = _SHARES_KEY_HEADS if allowed else lambda *_: False


class Skeleton:
    def __init__(self, config: Any, dtype: torch.dtype) -> None:
        # Buffers are built for real: `inv_freq` and its like are in no file.
        with init_empty_weights(include_buffers=False):
            self.module = AutoModelForCausalLM.from_config(config, dtype=dtype, **attention_kind(config))
        self.module.tie_weights()
        self.module.eval().requires_grad_(False)
        self.stack_name, self.layers = self._find_layers()
        self.head = self.module.get_output_embeddings()
        # The modules that get an adapter and are quantised, and whether each stores inputs x outputs.
        self.linears = {
            name: isinstance(module, Conv1D)
            for name, module in self.layers.named_modules(prefix=self.stack_name)
            if isinstance(module, nn.Linear | Conv1D)
        }

    def weight_name(self, module: nn.Module) -> str:
        return next(f"{name}.weight" for name, each in self.module.named_modules() if each is module)

    @property
    def table_names(self) -> tuple[str, str]:
        """Of the embedding's weight and the head's, which some models tie."""
        return self.weight_name(self.module.get_input_embeddings()), self.weight_name(self.head)

    def _find_layers(self) -> tuple[str, nn.ModuleList]:
        lists = {name: module for name, module in self.module.named_modules() if isinstance(module, nn.ModuleList)}
        if not lists:
            raise InputError("This model has no stack of layers. Choose another model.")
        name = max(lists, key=lambda name: sum(weight.numel() for weight in lists[name].parameters()))
        return name, lists[name]

    def keys_on_disk(self, keys: Iterable[str]) -> dict[str, str]:
        """For each of the model's tensors, its key in a checkpoint. Refuses a checkpoint that lacks one."""
        state = self.module.state_dict(keep_vars=True)
        transforms = get_model_conversion_mapping(self.module)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        found: dict[str, str] = {}
        for key in keys:
            name, converted = rename_source_key(key, renamings, converters, self.module.base_model_prefix, state)
            if converted is not None and name in state:
                raise InputError(
                    f"This model's files store {key} in another shape than the model uses, as mixtures of experts "
                    "do. That cannot be streamed. Choose a dense model, such as a Llama, Qwen, Mistral or Gemma."
                )
            found[name if name in state else key] = key
        tied = {id(state[name]): key for name, key in found.items() if name in state}
        for name, tensor in state.items():
            if name not in found and id(tensor) in tied:
                found[name] = tied[id(tensor)]
            elif name not in found and tensor.is_meta:
                raise InputError(f"The model's files lack {name}, which its config.json calls for. Download it again.")
        return {name: found[name] for name in state if name in found}
