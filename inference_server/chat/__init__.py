"""Between text and token ids: tokenizers, chat templates, and the parsers of replies."""
