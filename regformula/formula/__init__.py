"""The text of a formula, parsed with no knowledge of the data.

`tokens` cuts it up, `parser` reads it into the `Formula` of `terms`, `algebra` multiplies out the
operators between terms, and `expressions` reads what stands inside one, such as ``log(x + 1)``.
"""
