"""Options that apply to every view: normalization, hooks and returns."""
