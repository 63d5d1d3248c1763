"""Parse a JSON document into a graph of subschemas: dialects, keywords and references."""
