"""Model files and tokenizers, as other tools save them."""
