"""Tiles to one image or segmentation."""
