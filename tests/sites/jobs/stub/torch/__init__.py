"""A stub torch with torch.distributed, which the test images' fake torch lacks."""
