"""What answers in a chat is what was trained."""

import pytest
import transformers

from lowmem_ui.plan.settings import Budget
from lowmem_ui.runs.trained import find_trained
from lowmem_ui.worker import chat
from lowmem_ui.worker.model.frozen import Matrix
from tests.support import stock
from tests.support.exports import our_adapter


@pytest.mark.parametrize(("family", "quant"), [("llama", "nf4"), ("gemma2", "none"), ("gpt2", "none")])
def test_a_streamed_chat_gives_stock_generates_answer(family, quant, device, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(Matrix, "whole", lambda self: pytest.fail("A whole weight was copied."))
    base, pieces = tiny_model(family), []
    adapter = our_adapter(base, tmp_path / "adapter", quant)
    device.best_compute = "fp32"
    chat.answer(
        find_trained(adapter), "Hi", 8, device, Budget(ram="1MB"), lambda message: pieces.append(message["text"])
    )

    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, return_tensors="pt"
    )
    output = stock.load_tuned(base, adapter, quant).generate(**inputs, max_new_tokens=8, do_sample=False)
    expected = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    assert "".join(pieces) == expected != ""
