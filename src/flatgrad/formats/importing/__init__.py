"""What the imports from PyTorch and Keras share: a network that grows layer by layer, in another order of axes."""
