"""Reports on what the backend did with a function, and on how it ran. Nothing below them imports them."""
