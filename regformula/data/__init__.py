"""Frames, files and clusters as chunks of columns, and map-reduce over them."""
