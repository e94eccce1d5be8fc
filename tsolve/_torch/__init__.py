"""Every use of torch's private interfaces, and the bridge to torch.compile."""
