"""The judges: plain transformers, PEFT and bitsandbytes, with none of our engine."""

import bitsandbytes.functional as bnb
import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers.pytorch_utils import Conv1D

_UNQUANTISED = ("lm_head", "router.proj", "shared_expert_gate", "per_layer_model_projection")


def load_base(folder, quant="none", dtype=torch.float32):
    """The model, with the weights that bitsandbytes gives back after quantising them whole."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    for name, module in model.named_modules():
        if quant != "none" and isinstance(module, torch.nn.Linear | Conv1D) and not name.endswith(_UNQUANTISED):
            turn = (lambda weight: weight.T.contiguous()) if isinstance(module, Conv1D) else (lambda weight: weight)
            module.weight.data = turn(_round_trip(turn(module.weight.data), quant))
    for name, weight in model.named_parameters():
        if quant != "none" and ".experts." in name:
            weight.data = torch.stack([_round_trip(expert, quant) for expert in weight.data])
        weight.data = weight.data.to(dtype)
    return model.eval()


def _round_trip(weight, quant):
    if quant == "nf4":
        # As one row: with AVX-512, bitsandbytes misreads rows that are not a whole number of its groups.
        return bnb.dequantize_4bit(*bnb.quantize_4bit(weight.view(1, -1), quant_type="nf4")).view_as(weight)
    return bnb.int8_vectorwise_dequant(*bnb.int8_vectorwise_quant(weight.float())[:2])


def load_tuned(folder, adapter, quant="none"):
    return peft.PeftModel.from_pretrained(load_base(folder, quant), str(adapter), torch_device="cpu").eval()


def with_lora(model, recipe, weights, targets="all-linear"):
    options = {"r": recipe.rank, "lora_alpha": recipe.alpha, "use_rslora": recipe.scaling == "rslora"}
    config = peft.LoraConfig(**options, target_modules=targets, task_type="CAUSAL_LM")
    tuned = peft.get_peft_model(model, config).eval()
    assert peft.get_peft_model_state_dict(tuned).keys() == weights.keys()
    peft.set_peft_model_state_dict(tuned, {key: value.cpu() for key, value in weights.items()})
    return tuned


def loss(model, rows):
    def padded(values, filler):
        return pad_sequence([torch.tensor(value) for value in values], True, filler).to(model.device)

    return model(
        input_ids=padded([row.input_ids for row in rows], 0),
        attention_mask=padded([[1] * len(row.input_ids) for row in rows], 0),
        labels=padded([row.labels for row in rows], -100),
    ).loss


def summed_loss(model, row):
    logits = model(input_ids=torch.tensor([row.input_ids]), use_cache=False).logits[0, :-1]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(row.labels[1:]), reduction="sum")


def gradients(tuned):
    return {
        name.replace(".default", ""): torch.zeros_like(weight) if weight.grad is None else weight.grad
        for name, weight in tuned.named_parameters()
        if weight.requires_grad
    }


def distance(ours, theirs):
    """The relative distance between two tensors, or between two dicts of them taken together."""
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = (torch.cat([side[key].cpu().flatten() for key in theirs]) for side in (ours, theirs))
    ours, theirs = ours.cpu().double(), theirs.cpu().double()
    return ((ours - theirs).norm() / theirs.norm()).item()
