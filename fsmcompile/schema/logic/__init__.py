"""Translates subschemas to constraints, which have one Boolean formula for each JSON type."""
