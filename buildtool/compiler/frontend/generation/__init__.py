"""Text generation with transformers models, through the interfaces and conventions that they have in common."""
