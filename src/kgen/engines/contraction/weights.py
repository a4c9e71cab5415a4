"""The cost model's weights, as `tools/fit_cost_model.py` writes them. A term that is not here has weight 1."""

WEIGHTS: dict[str, dict[str, float]] = {"direct": {}, "fma": {}, "matrix": {}, "wgmma": {}}
