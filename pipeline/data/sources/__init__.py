"""Where rows come from: listing files, and reading their footers, schemas and row groups."""
