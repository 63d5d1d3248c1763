"""The JSON Schema front end: `parse` a document, translate it to `logic`, and `build` fragments."""
