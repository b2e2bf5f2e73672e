"""Running under `torch.compile`, Accelerate and Thunder."""
