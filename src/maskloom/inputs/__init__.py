"""Files to documents, and documents to sentences."""
