"""Necks: they fuse the backbone's feature maps, which are ordered finest first."""
