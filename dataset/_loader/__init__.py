"""`DataLoader`: PyTorch's way of loading, as plans for the engine. Only the `torch_` modules import torch."""
