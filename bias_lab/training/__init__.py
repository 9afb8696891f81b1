"""The LoRA training loop and its losses."""
