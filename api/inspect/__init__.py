"""`explain`, `diff` and `dataflow`: what a call compiled to, as text and as HTML."""
