"""Fine-tune language models that are larger than your memory. The public API is `lowmem_ui.api`."""
