"""Text as a model's input and output: tokenizers, chat templates and Generator."""
