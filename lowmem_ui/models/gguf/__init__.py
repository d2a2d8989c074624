"""What is known of llama.cpp's families, vocabularies and files, for both reading and writing a GGUF."""
