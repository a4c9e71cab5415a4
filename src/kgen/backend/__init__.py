"""`torch.compile(model, backend="kgen")`. docs/models.md is its manual."""
