"""A weight format that the product lacks: bytes that count steps up from the least weight of their row."""

from lowmem_ui.models.formats.weight_format import Encoding, WeightFormat


class OffsetBytes(WeightFormat):
    name, bytes_per_weight, decoded_type = "offset_bytes", 1.0, "fp32"
    companion_marks = (".weight_step", ".weight_least")

    def is_stated_by(self, quantization_config):
        return quantization_config.get("quant_method") == "offset_bytes"

    def holds(self, key, tensors):
        return f"{key}_step" in tensors

    def encoding(self, key, tensors):
        spans = {"weight": tensors[key], "step": tensors[f"{key}_step"], "least": tensors[f"{key}_least"]}
        return Encoding(tensors[key].shape, spans, decode)


def decode(parts, ranges):
    for start, stop in ranges:
        yield parts["weight"][start:stop].float() * parts["step"][start:stop] + parts["least"][start:stop]
