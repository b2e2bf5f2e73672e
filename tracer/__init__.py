"""Records a PyTorch program as a functional trace that prints as Python."""
