"""What a draw is, for every stage: its recipe, its formulas and their reference."""
