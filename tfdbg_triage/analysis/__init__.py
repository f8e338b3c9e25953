"""Steps in, facts out: what did harm, where it came from, and why. Imports only `model`."""
