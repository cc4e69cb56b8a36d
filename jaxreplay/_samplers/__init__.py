"""Samplers: how likely each anchor is, whatever a view makes of it. One file each."""
