"""Where each step of a dump begins and ends, and which step it is."""
