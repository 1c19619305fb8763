"""Stored models: model folders, their migrations, converting and exporting."""
