"""Join tiles into one image or segmentation.

Start at `assembly`. `mosaic` says which tile each voxel comes from. `images` copies or blends the
tiles, and `labels` joins the objects that cross the seams between tiles.
"""
