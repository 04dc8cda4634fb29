"""The rows of the table. Every file here has a list ROWS, and is found without being named."""
