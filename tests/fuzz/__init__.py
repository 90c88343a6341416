"""Fuzz targets for every reader of files, and their seeds. See __main__.py."""
