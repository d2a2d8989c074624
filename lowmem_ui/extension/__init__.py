"""The page as a tab in text-generation-webui, which is called the host.

The code that runs in the host's process needs only the host's Gradio and the standard library.
"""
