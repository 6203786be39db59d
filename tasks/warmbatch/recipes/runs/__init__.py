"""One run of a recipe: creating it, advancing it round by round, and publishing its dataset."""
