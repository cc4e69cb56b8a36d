"""`save` and `load`. docs/save_format.md describes the format."""
