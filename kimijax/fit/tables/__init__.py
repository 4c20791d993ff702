"""Reads tables of runs from any trainer."""
