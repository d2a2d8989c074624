"""The page as a tab in text-generation-webui. What runs in the host needs only its Gradio and the standard library."""
