"""The Hugging Face format: its config.json, its tensors' names, and its safetensors files."""
