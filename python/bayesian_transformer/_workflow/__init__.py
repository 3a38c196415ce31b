"""From labelled texts to a trained classifier. It needs the `transformers` extra."""
