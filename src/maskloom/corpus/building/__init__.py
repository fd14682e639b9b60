"""Text in, a corpus folder out."""
