"""The stored model and its predictor. Needs neither Ray nor TorchRec."""
