"""Normal forms: loops and affine accesses, with unit dimensions dropped, neighbours merged and names forgotten."""
