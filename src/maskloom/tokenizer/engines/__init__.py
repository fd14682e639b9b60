"""Text to ids. The `tokenizers` library defines what is right; faster engines serve where they are exact."""
