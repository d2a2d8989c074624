"""From a user's file to examples, and from examples to tokens and labels."""
