"""What a view, a sampler and an option each provide, and the reader that they are given."""
