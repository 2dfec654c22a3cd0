"""Intervals, plots, tables and pages."""
