"""Plans launches for a card, and finds the policies that are fastest on it."""
