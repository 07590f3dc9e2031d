"""Oscar's captioning and retrieval files, read in place. docs/original-data.md describes them."""
