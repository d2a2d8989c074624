"""The web page. It needs only Gradio and is handed the API, so that it can also run inside another program's Gradio."""
