"""Packed dumps: the few spans that a diagnosis rests on, and an index of what was left out."""
