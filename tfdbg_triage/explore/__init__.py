"""Listings, surveys and backtraces, for tables and figures."""
