"""The page. It imports only gradio and is handed the API, so that it can also run inside another program's Gradio."""
