"""The TorchX scheduler `trialyard`. TorchX finds it by its entry point, and every module here is private."""
