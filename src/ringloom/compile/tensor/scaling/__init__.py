"""Merges linear maps, and moves constant factors to where they cost nothing."""
