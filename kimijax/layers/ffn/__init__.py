"""Feed-forwards: the dense MLP and the mixture of experts."""
