"""Frames, files, queries and clusters as chunks of columns, and map-reduce over them.

`opening.open_source` turns ``data=`` into a `source.Source`, of one of three kinds:

- a `frame.Frame` has all rows in memory;
- a `stream.Stream` hands out chunks again on each pass;
- a `reader.Reader` is a file or a query. It is read once, into a Frame if the columns in use fit
  in memory, and into a Stream over a temporary file if they do not.

`values` has the kinds of column, and `codes` numbers, crosses and nests groups of rows.
"""
