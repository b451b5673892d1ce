"""Reports on what the backend did with a function, and on how that function ran."""
