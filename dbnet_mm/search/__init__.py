"""Searching a photo collection by phrase."""
