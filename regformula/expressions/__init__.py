"""The expressions inside terms: what their names mean, what they learn, and their values."""
