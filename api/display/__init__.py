"""Traces and reports as HTML and SVG."""
