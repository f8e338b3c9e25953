"""Turns a tfdbg2 dump into steps. Whatever the dump does not record is guessed here alone."""
