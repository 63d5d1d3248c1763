"""The delimiters and whitespace between keys and values, in JSON and in other styles."""
