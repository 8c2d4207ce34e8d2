"""Meshes, and the two ways to work on a vocabulary that is split over one."""
