"""Attaches PEFT's LoRA modules to a model. Training, chat and an export's check all do it through here."""

import dataclasses
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, set_peft_model_state_dict

from lowmem_ui.runs.renaming import AdapterFiles


def attach(model: Any, config: LoraConfig, tensors: dict[str, torch.Tensor] | None, name: str = "default") -> Any:
    """Attach an adapter to `model` in place, and return PEFT's wrapper. Pass that wrapper to attach a further adapter.

    `tensors` are keyed as PEFT saves them. Without them, the new modules hold no weights at all.
    """
    if isinstance(model, PeftModel):
        model.add_adapter(name, config)
    else:
        model = get_peft_model(model, config, name, low_cpu_mem_usage=tensors is None)
    if tensors is not None:
        set_peft_model_state_dict(model, tensors, name)
    return model.eval()


def config_of(adapter: AdapterFiles, **changes: Any) -> LoraConfig:
    """A saved adapter's config for inference, without the keys that other tools or a newer PEFT have added."""
    known = {field.name for field in dataclasses.fields(LoraConfig) if field.init} - {"runtime_config"}
    options = {name: value for name, value in adapter.config.items() if name in known}
    options |= {"task_type": "CAUSAL_LM", "inference_mode": True, "init_lora_weights": True}
    return LoraConfig(**options | {"base_model_name_or_path": None} | changes)
