"""Chat templates in the styles of the popular families, each with the habit that trips fine-tuners."""

_CALLS = (
    "{% for call in message.tool_calls or [] %}<call>{{ call.function.name }} "
    "{{ call.function.arguments | tojson }}</call>{% endfor %}"
)
_TOOLS = "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
_PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"

STYLES = {
    # A default system prompt, with characters that mean something to Go and to a Modelfile.
    "chatml": (
        "{% if messages[0].role != 'system' %}<|start|>system\nSay {{ '{{ \"\"\" }}' }}\u00a0well.<|end|>\n{% endif %}"
        f"{_TOOLS}{{% for message in messages %}}<|start|>{{{{ message.role }}}}\n{{{{ message.content }}}}{_CALLS}"
        f"<|end|>\n{{% endfor %}}{_PROMPT}"
    ),
    # Writes BOS itself, and trims.
    "llama3": (
        "{{ bos_token }}{% for message in messages %}<|start|>{{ message.role }}<|header|>\n\n"
        "{{ message.content | trim }}<|turn|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant<|header|>\n\n{% endif %}"
    ),
    # No generation prompt, a space before the answer, and a system prompt that shows only before a last question.
    "mistral": (
        "{% set system = messages[0].content if messages[0].role == 'system' else '' %}{{ bos_token }}"
        "{% for message in messages %}{% if message.role == 'user' %}[INST] "
        "{% if loop.last and system %}{{ system }}\n\n{% endif %}{{ message.content }}[/INST]"
        "{% elif message.role == 'assistant' %}{{ ' ' + message.content | trim + eos_token }}{% endif %}{% endfor %}"
    ),
    # Refuses a system role, trims, and ends a turn with another token than EOS.
    "gemma": (
        "{{ bos_token }}{% for message in messages %}"
        "{% if message.role == 'system' %}{{ raise_exception('There is no system role') }}{% endif %}"
        "<|start|>{{ 'model' if message.role == 'assistant' else message.role }}\n"
        "{{ message.content | trim }}<|turn|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|start|>model\n{% endif %}"
    ),
    # Only the last answer gets a think block; earlier ones lose theirs.
    "qwen3": (
        f"{_TOOLS}{{% for message in messages %}}<|start|>{{{{ message.role }}}}\n"
        "{% if message.role == 'assistant' %}{% set parts = message.content.split('</think>') %}"
        "{% if loop.last %}<think>\n{{ parts[0].replace('<think>', '').strip() if parts[1:] else '' }}\n</think>\n\n"
        f"{{% endif %}}{{{{ parts[-1].lstrip() }}}}{_CALLS}{{% else %}}{{{{ message.content }}}}{{% endif %}}"
        f"<|end|>\n{{% endfor %}}{_PROMPT}"
    ),
}
