"""Options that every view gets: frames, normalization and episode-end work."""
