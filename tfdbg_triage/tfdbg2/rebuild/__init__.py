"""From the records of a span to the dataflow of its step."""
