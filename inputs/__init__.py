"""From a user's file to tensors and back: reading and preparation, kind by kind."""
