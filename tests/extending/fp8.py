"""A weight format that the product lacks: 8-bit floats with a scale for each row."""

from lowmem_ui.models.formats.weight_format import Encoding, WeightFormat


class Fp8(WeightFormat):
    name, bytes_per_weight, decoded_type = "fp8", 1.0, "fp32"
    companion_marks = (".weight_scale",)

    def is_stated_by(self, quantization_config):
        return quantization_config.get("quant_method") == "fbgemm_fp8"

    def holds(self, key, tensors):
        return f"{key}_scale" in tensors

    def encoding(self, key, tensors):
        return Encoding(tensors[key].shape, {"weight": tensors[key], "scales": tensors[f"{key}_scale"]}, decode)


def decode(parts, ranges):
    return (parts["weight"][start:stop].float() * parts["scales"][start:stop] for start, stop in ranges)
