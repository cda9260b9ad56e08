"""Training records: extraction from frames, storage and sampling."""
