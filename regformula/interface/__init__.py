"""What users hold: the Model, the Result, and the keywords that make them."""
