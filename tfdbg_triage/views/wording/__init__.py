"""Every sentence of a diagnosis, written from its facts."""
