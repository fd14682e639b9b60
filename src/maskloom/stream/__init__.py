"""Position → rows: order, mixing and the saved state. Pure: no threads, no framework, nothing that changes."""
